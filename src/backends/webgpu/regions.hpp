// Cutting an op into parts whose arrays each fit in one binding.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "backends/gpu/region.hpp"
#include "backends/webgpu/gpu.hpp"
#include "core/cache_rows.hpp"

namespace foveal::webgpu {

using gpu::Region, gpu::region_of, gpu::crop, gpu::for_each_part, gpu::outer_axis;

/// Without the axes before the last four, which have one index each.
inline Tensor last_four(Tensor tensor) {
  while (tensor.rank > 4) tensor = without_first_axis(tensor);
  return tensor;
}

/// The bytes of its buffer that a binding of the tensor takes, with any scales after its last row.
inline Range binding_of(const Tensor& tensor) {
  Range bytes = extent_of(tensor);
  const int64_t features = tensor.rank > 0 ? tensor.shape[tensor.rank - 1] : 0;
  bytes.end += stored_size(tensor.dtype, features) - features;
  return {round_down(bytes.begin, kBindingAlignment), round_up(bytes.end, 4)};
}

inline bool fits(const Tensor& tensor) {
  return count_elements(tensor) == 0 || binding_of(tensor).size() <= Gpu::get().binding_bytes;
}

/// Of the first tensor that does not fit, the axis that spans most, if `region` can be cut there.
inline std::optional<int> axis_to_cut(const Region& region, std::initializer_list<Tensor> tensors,
                                      int axes = Tensor::kMaxRank) {
  const auto large = std::ranges::find_if_not(tensors, fits);
  if (large == tensors.end()) return {};
  std::optional<int> widest;
  for (int64_t most = 0, axis = 0; axis < std::min(axes, large->rank); ++axis) {
    const int64_t span = std::abs(large->strides[axis]) * (large->shape[axis] - 1);
    if (region[axis].size() > 1 && span > most) std::tie(most, widest) = std::pair(span, axis);
  }
  return widest;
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
