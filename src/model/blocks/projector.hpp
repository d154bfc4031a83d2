#pragma once

#include "runtime/placer.hpp"

namespace foveal::engine {

/// From a vision tower's patches to the language model's embeddings, which it leaves in the
/// Forward: output(hidden(merged_norm((merge(norm(patches)) + shift) * gain))).
struct Projector final : Block {
  Layer place(Placer& placer) const override;

  int64_t patches = 1;  // of each token
  /// If set, merging is their sum times this (average pooling). Otherwise it puts them side by side
  /// (pixel shuffle).
  std::optional<float> pooling_factor;
  std::vector<float> shift, gain;
  NormSpec merged_norm;
  std::optional<Linear> hidden;
  Linear output;
  int64_t part = 0;  // of the embeddings; DeepStack's follow the first
};

}  // namespace foveal::engine
