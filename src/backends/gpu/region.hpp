// Splits an op that is too large for a device's limits into regions of its index space.
#pragma once

#include <algorithm>
#include <optional>

#include "core/tensor.hpp"

namespace foveal::gpu {

/// Some indices into each axis.
using Region = std::array<Range, Tensor::kMaxRank>;

inline Region region_of(const Tensor& tensor) {
  Region region{};
  for (int axis = 0; axis < tensor.rank; ++axis) region[axis] = {0, tensor.shape[axis]};
  return region;
}

/// On its first `axes` axes, or else on all.
inline Tensor crop(Tensor tensor, const Region& region, int axes = Tensor::kMaxRank) {
  for (int axis = 0; axis < std::min(axes, tensor.rank); ++axis) {
    tensor = slice(tensor, axis, region[axis]);
  }
  return tensor;
}

/// The first of `axes` axes that can be cut, if `too_large`.
inline std::optional<int> outer_axis(const Region& region, int axes, bool too_large) {
  for (int axis = 0; too_large && axis < axes; ++axis) {
    if (region[axis].size() > 1) return axis;
  }
  return {};
}

/// Halves the region along choose(region) until that gives no axis, and calls visit() on each part.
template <class Choose, class Visit>
void for_each_part(const Region& region, const Choose& choose, const Visit& visit) {
  const std::optional<int> axis = choose(region);
  if (!axis) return visit(region);
  const Range whole = region[*axis];
  // Round halves keep quads and tiles whole.
  const int64_t half = round_down(whole.size() / 2, whole.size() >= 128 ? 64 : 1);
  for (const Range part :
       {Range{whole.begin, whole.begin + half}, {whole.begin + half, whole.end}}) {
    Region smaller = region;
    smaller[*axis] = part;
    for_each_part(smaller, choose, visit);
  }
}

}  // namespace foveal::gpu
