#pragma once

#include "attention/checks.hpp"

namespace foveal {

/// A view, with no data yet, of the shape of a mask's tiles.
inline Tensor mask_tiles_for(Tensor mask) {
  mask.shape[mask.rank - 2] = ceil_div(mask.shape[mask.rank - 2], kMaskTileQueries);
  mask.shape[mask.rank - 1] = ceil_div(mask.shape[mask.rank - 1], kMaskTileKeys);
  return {nullptr, DType::kUint8, shape_of(mask).sizes};
}

inline void check_mask_tiles(const Tensor& mask, const Argument& tiles) {
  const Tensor expected = mask_tiles_for(mask);
  tiles.has_shape(shape_of(expected).sizes, "one for each 16 queries and 64 keys of the mask");
}

}  // namespace foveal
