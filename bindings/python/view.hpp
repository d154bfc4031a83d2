#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include <optional>
#include <string_view>

#include "foveal/device.hpp"
#include "foveal/runtime.hpp"

namespace foveal::python {

namespace nb = nanobind;

/// A tensor, and the Python array or device array that keeps its memory alive.
struct View {
  Tensor tensor;
  nb::ndarray<nb::ro> array;
  std::optional<DeviceArray> device_array;

  /// From a library with streams of its own: the current one, and what makes its arrays.
  uintptr_t stream = 0;
  nb::object allocator;

  Execution execution() const { return {.stream = reinterpret_cast<void*>(stream)}; }
};

/// Zeros on a device, and anything on the CPU.
View allocate(std::span<const int64_t> shape, DType dtype, Device device);
Device device_named(std::string_view name);
std::string_view name_of(Device device);

/// Both use the names of NumPy and PyTorch. `argument` is what an error calls the name.
DType dtype_named(std::string_view argument, std::string_view name);
std::string_view name_of(DType dtype);

void bind_view(nb::module_& module);

inline nb::ndarray<nb::numpy, float> to_array(std::vector<float> floats) {
  using Floats = std::vector<float>;
  auto* values = new Floats(std::move(floats));
  const nb::capsule owner(values, [](void* owned) noexcept { delete static_cast<Floats*>(owned); });
  return {values->data(), {values->size()}, owner};
}

}  // namespace foveal::python
