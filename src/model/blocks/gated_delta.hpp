#pragma once

#include "model/blocks/recurrent_weights.hpp"
#include "runtime/recurrent_cache_group.hpp"

namespace foveal::engine {

/// Gated DeltaNet, a linear attention: a short convolution, and then the gated delta rule.
struct GatedDelta final : Block {
  GatedDelta(Builder& builder, int64_t layer);

  Reach reach() const override { return Reach::kWritesCache; }
  Layer place(Placer& placer) const override;

  RecurrentCacheGroup::Key shape;
  Linear inputs;  // queries, keys, values, the output's gate, beta, and the decay
  Linear output;
  Taps taps;
  std::vector<float> gates;  // [heads, 2], as DeltaProblem's
  NormSpec head_norm;
  NormGateAdd::Activation output_gate = NormGateAdd::kSilu;
};

}  // namespace foveal::engine
