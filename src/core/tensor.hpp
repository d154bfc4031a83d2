// Reading shapes, strides and rows of a Tensor.
#pragma once

#include <cstddef>
#include <iosfwd>
#include <memory>
#include <span>

#include "core/arithmetic.hpp"
#include "core/dtype.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// A row-major tensor that owns its memory on a device.
struct Array : Tensor {
  std::shared_ptr<void> memory;

  explicit operator bool() const { return memory != nullptr; }
};

/// Prints as [2, 8, 128].
struct Shape {
  std::span<const int64_t> sizes;
};
FOVEAL_INTERNAL std::ostream& operator<<(std::ostream& stream, Shape shape);

inline Shape shape_of(const Tensor& tensor) { return {std::span(tensor.shape).first(tensor.rank)}; }

/// The number of indices into the first `axes` axes.
FOVEAL_INTERNAL int64_t count_indices(const Tensor& tensor, int axes);

inline int64_t count_elements(const Tensor& tensor) { return count_indices(tensor, tensor.rank); }

/// The address for the `index`th (in row-major order) of the indices into the first `axes` axes.
FOVEAL_INTERNAL std::byte* address_of(const Tensor& tensor, int axes, int64_t index);

/// The same memory with an axis of size 1 before `axis`.
FOVEAL_INTERNAL Tensor insert_axis(Tensor tensor, int axis);

inline Tensor with_rank(Tensor tensor, int rank) {
  while (tensor.rank < rank) tensor = insert_axis(tensor, 0);
  return tensor;
}

/// The same memory at the first index into the first axis.
FOVEAL_INTERNAL Tensor without_first_axis(Tensor tensor);

/// The same memory with one index into each axis along which it only repeats.
FOVEAL_INTERNAL Tensor without_repeats(Tensor tensor);

/// The same memory with only `some` of the indices into `axis`.
inline Tensor slice(Tensor tensor, int axis, Range some) {
  const int64_t bytes = some.begin * tensor.strides[axis] * size_of(tensor.dtype);
  if (tensor.device == Device::kWebGpu) {
    tensor.buffer_offset += bytes;
  } else {
    tensor.data = static_cast<std::byte*>(tensor.data) + bytes;
  }
  tensor.shape[axis] = some.size();
  return tensor;
}

/// The addresses that a tensor spans or, on WebGPU, the bytes of its buffer. With a `period`, only
/// along the axes whose strides it does not divide: the whole lies within copies of that range.
FOVEAL_INTERNAL Range extent_of(const Tensor& tensor, int64_t period = 0);

/// Where a token, or one head of it, begins in float32 activations.
inline float* floats_of(const Tensor& tensor, int64_t token, int64_t head = 0) {
  return static_cast<float*>(tensor.data) + token * tensor.strides[0] + head * tensor.strides[1];
}

/// Elements of one type at a fixed distance from each other.
struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;  // bytes

  Row from(int64_t index) const { return {data + index * stride, dtype, stride}; }
  bool contiguous() const { return stride == size_of(dtype); }
};

/// The `index`th row along the last axis.
inline Row row_of(const Tensor& tensor, int64_t index) {
  const int last = tensor.rank - 1;
  return {address_of(tensor, last, index), tensor.dtype,
          tensor.strides[last] * size_of(tensor.dtype)};
}

/// An array as kernels see it: [batch or page, head, token, feature], with strides in bytes.
/// An axis of size 1 broadcasts.
struct Rows {
  Rows() = default;
  /// From a tensor of rank 4 whose middle axes are heads then tokens or, if not, the reverse.
  FOVEAL_INTERNAL explicit Rows(const Tensor& tensor, bool heads_first = true);

  explicit operator bool() const { return present; }
  std::byte* address(int64_t batch, int64_t head, int64_t token) const {
    return data + batch * batch_stride + head * head_stride + token * token_stride;
  }
  Row at(int64_t batch, int64_t head, int64_t token) const {
    return {address(batch, head, token), dtype, feature_stride};
  }
  bool contiguous() const { return size == 1 || feature_stride == size_of(dtype); }

  bool present = false;
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t size = 0;  // features
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t token_stride = 0;
  int64_t feature_stride = 0;
  int64_t buffer_offset = 0;
};

}  // namespace foveal
