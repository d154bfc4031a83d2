// Cutting an op into parts.
#pragma once

#include <algorithm>
#include <optional>

#include "core/tensor.hpp"

namespace foveal::gpu {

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

}  // namespace foveal::gpu
