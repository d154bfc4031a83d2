// DeepSeek V4's attention. One head of keys, which are the values too, serves all queries. A token
// sees a short window and, in most layers, compressed keys for all that is earlier: every one of
// them, or those that an indexer chooses.
#pragma once

#include "model/blocks/indexer.hpp"

namespace foveal::engine {

struct CompressedAttention final : Block {
  /// A ratio of 0 means the window alone.
  CompressedAttention(Builder& builder, int64_t layer, const Rope& rope, int64_t ratio,
                      bool indexed);

  Reach reach() const override { return Reach::kWritesCache; }
  Layer place(Placer& placer) const override;

  AttentionSpec window;
  Linear query_and_key, query_up;
  NormSpec query_norm, head_norm, key_norm;
  std::vector<float> sinks;
  std::vector<Linear> output_down;  // for each group of heads
  Linear output;
  std::optional<Compressor> compressor;
  std::optional<Indexer> indexer;
};

}  // namespace foveal::engine
