#include "python/view.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <new>

#include "attention/devices.hpp"
#include "core/error.hpp"
#include "core/tensor.hpp"
#include "python/unlocked.hpp"

namespace foveal::python {
namespace {

using namespace nb::literals;
using Code = nb::dlpack::dtype_code;

/// In the order of DType.
constexpr Code kCodes[] = {Code::Float,       Code::Float, Code::Bfloat, Code::Float8_E4M3FN,
                           Code::Float8_E5M2, Code::Bool,  Code::UInt,   Code::Int,
                           Code::Int,         Code::Int};

nb::dlpack::dtype describe(DType dtype, Code code) {
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

nb::dlpack::dtype describe(DType dtype) { return describe(dtype, kCodes[static_cast<int>(dtype)]); }

std::optional<DType> dtype_of(nb::dlpack::dtype description) {
  for (size_t index = 0; index < std::size(kDTypeNames); ++index) {
    if (describe(static_cast<DType>(index)) == description) return static_cast<DType>(index);
  }
  return std::nullopt;
}

/// Gives nothing for what is no array, or is of a type that foveal lacks: the caller says why.
std::optional<View> view(nb::handle source, std::string_view name, bool writable,
                         std::optional<std::string_view> dtype) {
  View made;
  if (nb::ndarray<> array; writable && nb::try_cast(source, array, false)) {
    made.array = nb::ndarray<nb::ro>(array);
  } else if (!nb::try_cast(source, made.array, false)) {
    return std::nullopt;
  } else {
    require(!writable, name, " is read-only, but needs to be writable");
  }
  const nb::ndarray<nb::ro>& array = made.array;
  const std::optional<DType> found = dtype ? dtype_named(name, *dtype) : dtype_of(array.dtype());
  if (!found || size_of(*found) != static_cast<int64_t>(array.itemsize())) return std::nullopt;
  require(array.ndim() <= Tensor::kMaxRank, name, " has ", array.ndim(),
          " axes, but may have at most ", Tensor::kMaxRank);
  const int device = array.device_type();
  require(device == nb::device::cpu::value || device == nb::device::cuda_host::value ||
              device == nb::device::cuda::value,
          name, " is on DLPack device type ", device, ", but needs to be on cpu or cuda");

  made.tensor = {array.data(), *found, std::span(array.shape_ptr(), array.ndim())};
  std::copy_n(array.stride_ptr(), array.ndim(), made.tensor.strides.begin());
  if (device != nb::device::cuda::value) return made;
  made.tensor.device = Device::kCuda;
  const int current = current_cuda_device();
  require(array.device_id() == current, name, " is on cuda:", array.device_id(),
          ", but the current device is cuda:", current, "; make that one current for the call");
  return made;
}

template <class... Framework>
nb::ndarray<Framework...> as_array(const Tensor& tensor, nb::handle owner, nb::dlpack::dtype dtype,
                                   int device_index = 0) {
  std::array<size_t, Tensor::kMaxRank> shape{};
  std::copy_n(tensor.shape.begin(), tensor.rank, shape.begin());
  const int device =
      tensor.device == Device::kCuda ? nb::device::cuda::value : nb::device::cpu::value;
  return {
      tensor.data, static_cast<size_t>(tensor.rank), shape.data(), owner, nullptr, dtype, device,
      device_index};
}

View empty(const std::vector<int64_t>& shape, std::string_view dtype, std::string_view device) {
  return allocate(shape, dtype_named("out_dtype", dtype), device_named(device));
}

View allocate_beside(const View& like, std::span<const int64_t> shape, DType dtype) {
  if (!like.allocator) return allocate(shape, dtype, like.tensor.device);
  return nb::cast<View>(like.allocator(std::vector(shape.begin(), shape.end()), name_of(dtype)));
}

View empty_beside(const View& like, const std::vector<int64_t>& shape, std::string_view dtype) {
  return allocate_beside(like, shape, dtype_named("out_dtype", dtype));
}

/// Shaped like q, with the features of v.
View empty_output(const View& q, const View& v, std::optional<std::string_view> dtype) {
  Tensor like = q.tensor;
  if (like.rank > 0 && v.tensor.rank > 0)
    like.shape[like.rank - 1] = shape_of(v.tensor).sizes.back();
  if (is_float8(like.dtype)) like.dtype = DType::kBfloat16;
  return allocate_beside(q, shape_of(like).sizes,
                         dtype ? dtype_named("out_dtype", *dtype) : like.dtype);
}

}  // namespace

View allocate(std::span<const int64_t> shape, DType dtype, Device device) {
  if (device != Device::kCpu) {
    const Unlocked unlocked;
    const DeviceArray array(device, dtype, shape);
    return {array.tensor(), {}, array};
  }
  static constexpr std::align_val_t kAlignment{64};
  Tensor tensor(nullptr, dtype, shape);
  if (count_elements(tensor) > INT64_MAX / 8) throw std::bad_alloc();
  tensor.data = operator new(count_elements(tensor) * size_of(tensor.dtype), kAlignment);
  const nb::capsule owner(tensor.data,
                          [](void* data) noexcept { operator delete(data, kAlignment); });
  return {tensor, as_array<nb::ro>(tensor, owner, describe(tensor.dtype))};
}

Device device_named(std::string_view name) {
  const auto* found = std::ranges::find(kDeviceNames, name);
  require(found != std::end(kDeviceNames), "device is '", name,
          "', but must be auto, cpu, cuda or webgpu");
  return static_cast<Device>(found - kDeviceNames);
}

std::string_view name_of(Device device) { return kDeviceNames[static_cast<int>(device)]; }

DType dtype_named(std::string_view argument, std::string_view name) {
  for (size_t index = 0; index < std::size(kDTypeNames); ++index) {
    if (kDTypeNames[index] == name) return static_cast<DType>(index);
  }
  fail(ErrorCode::kUnsupportedType, argument, " is ", name,
       ", but needs float32, float16 or bfloat16");
}

std::string_view name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

void bind_view(nb::module_& module) {
  using Self = nb::pointer_and_handle<View>;
  nb::class_<View>(module, "View")
      .def_prop_ro("dtype", [](const View& self) { return name_of(self.tensor.dtype); })
      .def_prop_ro("device", [](const View& self) { return name_of(self.tensor.device); })
      .def_prop_ro("shape",
                   [](const View& self) {
                     const auto sizes = shape_of(self.tensor).sizes;
                     return std::vector(sizes.begin(), sizes.end());
                   })
      .def_rw("stream", &View::stream)
      .def_rw("allocator", &View::allocator)
      // These three are for the results of empty().
      .def("capsule",
           [](Self self) {
             return as_array<>(self.p->tensor, self.h, describe(self.p->tensor.dtype),
                               self.p->array.device_id());
           })
      .def("dlpack",
           [](Self self, int device_index) {
             return as_array<nb::array_api>(self.p->tensor, self.h, describe(self.p->tensor.dtype),
                                            device_index);
           })
      .def("numpy", [](Self self) {  // which knows bfloat16 and float8 only as bits
        const DType dtype = self.p->tensor.dtype;
        return as_array<nb::numpy>(self.p->tensor, self.h,
                                   dtype == DType::kBfloat16 || is_float8(dtype)
                                       ? describe(dtype, Code::UInt)
                                       : describe(dtype));
      });
  module.def("view", view, "source"_a.none(), "name"_a, "writable"_a, "dtype"_a = nb::none());
  module.def("empty", empty, "shape"_a, "dtype"_a, "device"_a);
  module.def("empty_beside", empty_beside);
  module.def("empty_output", empty_output);
}

}  // namespace foveal::python
