// What copies to and from a device need of strides.
#pragma once

#include "core/tensor.hpp"

namespace foveal::gpu {

inline int64_t bytes_of(const Tensor& tensor) {
  return count_elements(tensor) * size_of(tensor.dtype);
}

/// The same two views, with as few axes as both allow, but at least one.
std::array<Tensor, 2> coalesce(const Tensor& a, const Tensor& b);

bool contiguous(const Tensor& tensor);

/// Of one type and shape.
void copy_on_host(const Tensor& from, const Tensor& to);

}  // namespace foveal::gpu
