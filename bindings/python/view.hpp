#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <optional>
#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal::python {

namespace nb = nanobind;

/// A tensor, and the Python array that keeps its memory alive.
struct View {
  Tensor tensor;
  nb::ndarray<nb::ro> array;
};

/// Both use the names of NumPy and PyTorch. `argument` is what an error calls the name.
DType dtype_named(std::string_view argument, std::string_view name);
std::string_view name_of(DType dtype);

void bind_view(nb::module_& module);

}  // namespace foveal::python
