#pragma once

#include "model/blocks/ngram_table.hpp"
#include "model/blocks/recurrent_weights.hpp"

namespace foveal::engine {

/// Qwen's per-layer embedding (PLE). A token's n-grams give a value, which each residual stream
/// takes as far as it agrees with their key. A dilated convolution of that is added too.
struct NgramInput final : Block {
  NgramInput(Builder& builder, int64_t layer);

  Reach reach() const override { return Reach::kWritesCache; }
  Ties ties() const override { return {}; }
  bool is_sharded() const override { return false; }
  Layer place(Placer& placer) const override;

  NgramTable table;
  Linear keys_and_value;
  /// [streams, streams * width]: sums each stream's products, with the gains of both norms.
  std::vector<float> agreement;
  std::vector<NormSpec> convolution_norms;
  Taps taps;
  int64_t dilation;
};

}  // namespace foveal::engine
