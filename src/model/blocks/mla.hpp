// Multi-head latent attention (MLA). The KV cache holds one compressed vector and one RoPE key for
// each token.
//
// Absorbed, each head's query is carried into the latent space and attends to the cache as it is.
// Expanded, the keys and values of a few heads at a time are made from it, and attended as usual:
// that costs more for each key, but less for each pair of a query and a key.
#pragma once

#include "model/blocks/indexer.hpp"

namespace foveal::engine {

struct MlaBlock final : Block {
  MlaBlock(Builder& builder, int64_t layer);

  /// DeepSeek's sparse attention (DSA). With no indexer of its own, it reads the last one's lists.
  void make_sparse(Builder& builder, int64_t layer, bool has_indexer, bool interleaved);

  Reach reach() const override { return Reach::kWritesCache; }
  Ties ties() const override { return {true, absorbed.listed > 0 && !indexer}; }
  Layer place(Placer& placer) const override;

  AttentionSpec absorbed;
  Heads expanded;
  Linear query_and_latent, output;
  NormSpec query_norm, latent_norm;
  std::optional<Linear> query_up;                  // if the queries are of low rank
  std::vector<Linear> key_up, key_down, value_up;  // for each head; key_down is key_up transposed
  std::optional<Indexer> indexer;

 private:
  void load_heads(Loader& loader, const std::string& prefix);
};

}  // namespace foveal::engine
