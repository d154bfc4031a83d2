#pragma once

#include "model/blocks/recurrent_weights.hpp"
#include "runtime/recurrent_cache_group.hpp"

namespace foveal::engine {

/// Mamba-2: a short convolution, and then linear attention with a decay. Its B and C are the keys
/// and queries of that, and its groups are their heads.
struct Mamba2 final : Block {
  Mamba2(Builder& builder, int64_t layer);

  Reach reach() const override { return Reach::kWritesCache; }
  /// Its inner norm spans the heads, so every rank runs all of them.
  bool is_sharded() const override { return false; }
  Layer place(Placer& placer) const override;

  RecurrentCacheGroup::Key shape;
  Linear inputs;  // the output's gate, x, B, C, and the time step
  Linear output;
  Taps taps;
  std::vector<float> gates;  // [heads, 2], as DeltaProblem's
  std::vector<float> skips;  // D
  std::vector<NormSpec> group_norms;
};

}  // namespace foveal::engine
