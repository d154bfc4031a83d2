// Cutting an op into parts whose arrays each fit in one binding.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "backends/webgpu/gpu.hpp"

namespace foveal::webgpu {

/// Some indices into each axis.
using Box = std::array<Range, Tensor::kMaxRank>;

inline Box box_of(const Tensor& tensor) {
  Box box{};
  for (int axis = 0; axis < tensor.rank; ++axis) box[axis] = {0, tensor.shape[axis]};
  return box;
}

/// On its first `axes` axes, or else on all.
inline Tensor crop(Tensor tensor, const Box& box, int axes = Tensor::kMaxRank) {
  for (int axis = 0; axis < std::min(axes, tensor.rank); ++axis) {
    tensor = slice(tensor, axis, box[axis]);
  }
  return tensor;
}

/// Without the axes before the last four, which have one index each.
inline Tensor last_four(Tensor tensor) {
  while (tensor.rank > 4) tensor = without_first_axis(tensor);
  return tensor;
}

/// The bytes of its buffer that a binding of the tensor takes.
inline Range binding_of(const Tensor& tensor) {
  const Range bytes = extent_of(tensor);
  return {round_down(bytes.begin, kBindingAlignment), round_up(bytes.end, 4)};
}

inline bool fits(const Tensor& tensor) {
  return count_elements(tensor) == 0 || binding_of(tensor).size() <= Gpu::get().binding_bytes;
}

/// Of the first tensor that does not fit, the axis that spans most, if `box` can be cut there.
inline std::optional<int> axis_to_cut(const Box& box, std::initializer_list<Tensor> tensors,
                                      int axes = Tensor::kMaxRank) {
  const auto large = std::ranges::find_if_not(tensors, fits);
  if (large == tensors.end()) return {};
  std::optional<int> widest;
  for (int64_t most = 0, axis = 0; axis < std::min(axes, large->rank); ++axis) {
    const int64_t span = std::abs(large->strides[axis]) * (large->shape[axis] - 1);
    if (box[axis].size() > 1 && span > most) std::tie(most, widest) = std::pair(span, axis);
  }
  return widest;
}

/// The first of `axes` axes that can be cut, if `too_large`.
inline std::optional<int> outer_axis(const Box& box, int axes, bool too_large) {
  for (int axis = 0; too_large && axis < axes; ++axis) {
    if (box[axis].size() > 1) return axis;
  }
  return {};
}

/// Halves the box along choose(box) until that gives no axis, and calls visit() on each part.
template <class Choose, class Visit>
void for_each_part(const Box& box, const Choose& choose, const Visit& visit) {
  const std::optional<int> axis = choose(box);
  if (!axis) return visit(box);
  const Range whole = box[*axis];
  // Round halves keep quads and tiles whole.
  const int64_t half = round_down(whole.size() / 2, whole.size() >= 128 ? 64 : 1);
  for (const Range part :
       {Range{whole.begin, whole.begin + half}, {whole.begin + half, whole.end}}) {
    Box smaller = box;
    smaller[*axis] = part;
    for_each_part(smaller, choose, visit);
  }
}

/// The first `sizes` of each axis of an array as kernels see it, with all its features.
inline Tensor tensor_of(const Rows& rows, int64_t batch, int64_t heads, int64_t tokens) {
  if (!rows) return {nullptr, rows.dtype, {0, 0, 0, 0}};
  Tensor tensor(rows.data, rows.dtype, {batch, heads, tokens, rows.size});
  tensor.device = Device::kWebGpu;
  tensor.buffer_offset = rows.buffer_offset;
  tensor.strides = {rows.batch_stride, rows.head_stride, rows.token_stride, rows.feature_stride};
  for (int64_t& stride : tensor.strides) stride /= size_of(rows.dtype);
  return tensor;
}

}  // namespace foveal::webgpu
