#pragma once

#include "model/blocks/indexer.hpp"

namespace foveal::engine {

/// Multi-head or grouped-query attention (GQA), with RoPE.
struct SelfAttention final : Block {
  struct Kind {
    bool input_bias = false;  // of queries, keys and values
    bool output_bias = false;
    bool head_norms = false;
    bool gated = false;  // each head's query is followed by the logits of a gate on its output
    bool keys_as_values = false;
    const SelfAttention* owner = nullptr;  // of the KV cache, if this layer has no keys of its own
    std::string_view fused_name = "self_attn.qkv_proj";  // if the file has the three as one
    bool normed = true;
    bool attends = true;  // or else it only stores keys and values
  };

  SelfAttention(Builder& builder, int64_t layer, AttentionSpec attention, const Kind& kind);

  /// Adds it as two blocks, so that all keys can be stored before any token attends.
  SelfAttention& add_in_two(Builder& builder) &&;

  Reach reach() const override { return kind.owner ? Reach::kReadsCache : Reach::kWritesCache; }
  Ties ties() const override { return {.begins_layer = true, .cache_owner = kind.owner}; }
  Layer place(Placer& placer) const override;

  AttentionSpec spec;
  Kind kind;
  Linear query_key_value, output;
  NormSpec query_norm, key_norm, value_norm;  // of each head
  std::vector<float> sinks;
  std::optional<Indexer> indexer;
};

}  // namespace foveal::engine
