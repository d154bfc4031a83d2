// Exact attention over dense arrays. docs/attention.md gives the contract.
#pragma once

#include <cstdint>
#include <optional>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// A query at position p sees the keys p - left to p + right. An empty side is open.
struct Window {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
};

/// Rotary embedding applied on the fly to unrotated queries and keys: pair d of a vector of size
/// D at position p turns by p / scale * theta^(-2d / D).
struct Rotary {
  double theta = 10000;
  double scale = 1;
  bool interleaved = false;  // pairs are (2d, 2d + 1) rather than (d, d + D/2)
  /// Added to positions for the rotation alone. One integer, or one per request.
  std::optional<Tensor> query_offset;
  std::optional<Tensor> key_offset;
};

/// What holds for every layer of a step.
struct AttentionOptions {
  std::optional<double> scale;  // default: 1 / sqrt(size of a key)
  bool causal = false;
  Window window;
  std::optional<double> softcap;
  std::optional<Rotary> rotary;
  /// The position of the first query: one integer, or one per request. Default: keys - queries.
  std::optional<Tensor> query_offset;
};

/// The arrays of one call. Shapes are given here for attention(), and in plan.hpp for plans.
struct AttentionTensors {
  Tensor q;                            // [B, Hq, Q, D]
  Tensor k;                            // [B, Hkv, K, D]
  Tensor v;                            // [B, Hkv, K, Dv]
  Tensor out;                          // [B, Hq, Q, Dv]
  std::optional<Tensor> lse;           // [B, Hq, Q], float32: the natural log-sum-exp
  std::optional<Tensor> mask;          // boolean or additive; broadcasts to [B, Hq, Q, K]
  std::optional<Tensor> mask_tiles;    // from classify_mask(); computed here if absent
  std::optional<Tensor> alibi_slopes;  // [Hq]
  std::optional<Tensor> sinks;         // [Hq] logits
  /// Latent attention keeps the rotary features of queries and keys in arrays of their own,
  /// shaped like q and k but for the last axis. Pass the latent as both k and v.
  std::optional<Tensor> q_rope;
  std::optional<Tensor> k_rope;
  double k_scale = 1;  // multiplies the stored keys, as fp8 caches need
  double v_scale = 1;
  /// Integers [B or 1, Hkv or 1, Q, N]: each query sees only these keys. -1 is padding.
  std::optional<Tensor> key_indices;
};

/// The arrays of a sparse model's indexer. Its one head of keys serves all H of the queries.
struct IndexerTensors {
  Tensor q;                       // [B, H, Q, D]
  Tensor k;                       // [B, 1, K, D]
  std::optional<Tensor> weights;  // [B, H, Q]; default: ones
  Tensor out;                     // [B, 1, Q, N], int32
};

/// `key_lengths` ([B] integers) gives each request its own length within K.
FOVEAL_API void attention(const AttentionTensors& tensors, const AttentionOptions& options = {},
                          const std::optional<Tensor>& key_lengths = {},
                          const Execution& execution = {});

/// Gives key_indices: the N visible keys with the highest sum over heads of weight * max(q.k, 0),
/// the earlier among equals. They are in the order of their positions, and then come any -1s.
/// Of the options it takes causal, window and query_offset.
FOVEAL_API void select_keys(const IndexerTensors& tensors, const AttentionOptions& options = {},
                            const std::optional<Tensor>& key_lengths = {},
                            const Execution& execution = {});

}  // namespace foveal
