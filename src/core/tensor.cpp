#include "core/tensor.hpp"

#include <algorithm>
#include <ostream>

#include "core/error.hpp"

namespace foveal {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  if (index < std::size(kDTypeNames)) return stream << kDTypeNames[index];
  return stream << "unknown type " << static_cast<int>(dtype);
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  const auto index = static_cast<size_t>(device);
  if (index < std::size(kDeviceNames)) return stream << kDeviceNames[index];
  return stream << "unknown device " << static_cast<int>(device);
}

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.sizes.size(); ++axis) {
    stream << (axis == 0 ? "" : ", ") << shape.sizes[axis];
  }
  return stream << ']';
}

Tensor::Tensor(const void* data, DType dtype, std::span<const int64_t> shape)
    : data(const_cast<void*>(data)), dtype(dtype), rank(static_cast<int>(shape.size())) {
  require(shape.size() <= kMaxRank, "a tensor has at most ", kMaxRank, " axes, got ", shape.size());
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    this->shape[axis] = shape[axis];
    strides[axis] = stride;
    require(shape[axis] >= 0 && !__builtin_mul_overflow(stride, shape[axis], &stride), "shape ",
            Shape{shape}, " is negative or too large");
  }
}

int64_t count_indices(const Tensor& tensor, int axes) {
  int64_t count = 1;
  for (int axis = 0; axis < axes; ++axis) count *= tensor.shape[axis];
  return count;
}

std::byte* address_of(const Tensor& tensor, int axes, int64_t index) {
  int64_t offset = 0;
  for (int axis = axes - 1; axis > 0; --axis) {
    offset += index % tensor.shape[axis] * tensor.strides[axis];
    index /= tensor.shape[axis];
  }
  if (axes > 0) offset += index * tensor.strides[0];
  return static_cast<std::byte*>(tensor.data) + offset * size_of(tensor.dtype);
}

Tensor insert_axis(Tensor tensor, int axis) {
  for (int later = tensor.rank++; later > axis; --later) {
    tensor.shape[later] = tensor.shape[later - 1];
    tensor.strides[later] = tensor.strides[later - 1];
  }
  tensor.shape[axis] = 1;
  tensor.strides[axis] = 0;
  return tensor;
}

Tensor without_first_axis(Tensor tensor) {
  std::shift_left(tensor.shape.begin(), tensor.shape.end(), 1);
  std::shift_left(tensor.strides.begin(), tensor.strides.end(), 1);
  --tensor.rank;
  return tensor;
}

Tensor without_repeats(Tensor tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] == 0) tensor.shape[axis] = std::min<int64_t>(tensor.shape[axis], 1);
  }
  return tensor;
}

Range extent_of(const Tensor& tensor, int64_t period) {
  const int64_t first = tensor.device == Device::kWebGpu
                            ? tensor.buffer_offset
                            : static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data));
  Range bytes{first, first + size_of(tensor.dtype)};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = tensor.strides[axis] * size_of(tensor.dtype);
    if (period != 0 && stride % period == 0) continue;
    (stride < 0 ? bytes.begin : bytes.end) += stride * (tensor.shape[axis] - 1);
  }
  return bytes;
}

Rows::Rows(const Tensor& tensor, bool heads_first)
    : present(true),
      data(static_cast<std::byte*>(tensor.data)),
      dtype(tensor.dtype),
      size(tensor.shape[3]),
      buffer_offset(tensor.buffer_offset) {
  const auto stride = [&](int axis) {
    return tensor.shape[axis] == 1 ? 0 : tensor.strides[axis] * size_of(dtype);
  };
  batch_stride = stride(0);
  head_stride = stride(heads_first ? 1 : 2);
  token_stride = stride(heads_first ? 2 : 1);
  feature_stride = stride(3);
}

}  // namespace foveal
