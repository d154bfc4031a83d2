#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/tensor.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"
#ifdef FOVEAL_WITH_WEBGPU
#include "backends/webgpu/api.hpp"
#endif

namespace foveal::python {
namespace {

using namespace nb::literals;
using Guard = nb::call_guard<Unlocked>;

/// Every `step`th index from `start` on. With no count, that one index, and the axis goes.
View take(View view, int axis, int64_t start, std::optional<int64_t> count, int64_t step) {
  Tensor& tensor = view.tensor;
  tensor = slice(tensor, axis, {start, start + count.value_or(1)});
  tensor.strides[axis] *= step;
  if (count) return view;
  std::shift_left(tensor.shape.begin() + axis, tensor.shape.end(), 1);
  std::shift_left(tensor.strides.begin() + axis, tensor.strides.end(), 1);
  --tensor.rank;
  return view;
}

/// What the host only repeats is sent once.
View upload(const View& host, std::string_view device) {
  const Tensor once = without_repeats(host.tensor);
  View made = allocate(shape_of(once).sizes, once.dtype, device_named(device));
  {
    const Unlocked unlocked;
    copy(once, made.tensor);
  }
  for (int axis = 0; axis < once.rank; ++axis) {
    if (once.shape[axis] != host.tensor.shape[axis]) made.tensor.strides[axis] = 0;
  }
  made.tensor.shape = host.tensor.shape;
  return made;
}

}  // namespace

void bind_device(nb::module_& module) {
  module.def("take", take, "view"_a, "axis"_a, "start"_a, "count"_a.none(), "step"_a);
  module.def("upload", upload);
  module.def(
      "copy", [](const View& from, const View& to) { copy(from.tensor, to.tensor); }, Guard());
  module.def(
      "synchronize", [](std::string_view device) { synchronize(device_named(device)); }, Guard());
  module.def(
      "device_name", [](std::string_view device) { return device_name(device_named(device)); },
      Guard());
#ifdef FOVEAL_WITH_WEBGPU
  module.def("load_webgpu_from", webgpu::load_from);
#else
  module.def("load_webgpu_from",
             [](std::string_view) {});  // the device is refused at its first use
#endif
}

}  // namespace foveal::python
