// The gated delta rule, as every backend solves it: in chunks of up to 64 tokens.
//
// A chunk starts from a state, which it only reads, and may end with another. In the engine, chunks
// are pages, and one that is not yet whole keeps a log of its tokens. So it can go on from any of
// them, and a step that is abandoned, or a rejected draft token, has spoilt nothing.
#pragma once

#include <span>

#include "core/tensor.hpp"

namespace foveal {

inline constexpr int64_t kDeltaChunk = 64;
inline constexpr int64_t kMaxDeltaSize = 256;  // of a key or a value
inline constexpr float kDeltaEpsilon = 1e-6F;  // of the norms of queries and keys

/// Some tokens of one chunk. An absent state or log is -1, and an absent first state is zeros.
struct DeltaJob {
  int32_t round;  // each but the first goes on from the job before it
  int32_t batch, first_token, tokens;
  int32_t first_place;  // in the chunk; the log has those before it
  int32_t from_state, to_state, log;
};

/// Of one head of one page. Each backend has its own order.
constexpr int64_t delta_log_floats(int64_t key_size, int64_t value_size) {
  return kDeltaChunk * (round_up(key_size, 16) + round_up(value_size, 16) + 4);
}

struct DeltaProblem {
  std::span<const DeltaJob> jobs;
  Tensor q, k;             // [batch, key heads, tokens, key size]
  Tensor v, out;           // [batch, heads, tokens, value size]
  Tensor log_decay, beta;  // [batch, heads, tokens, 1]
  Tensor states;           // float32 [states, heads, key size, value size]
  Tensor logs;             // float32 [logs, heads, 1, delta_log_floats()], if any job has one
  /// Float32 [1, heads, 1, 2], if the two gates are still logits: then beta goes through a sigmoid,
  /// and log_decay becomes the first of these times the softplus of itself plus the second.
  Tensor gates;
  float scale = 1;
  bool normalizes = false;
  bool tiled = false;  // head h takes key head h % key heads, as in GGUF, and not h / group size
  /// As Mamba-2: a value is added whole, whatever its key recalls, and beta's logit goes through
  /// the same softplus as the decay's.
  bool only_adds = false;

  int64_t heads() const { return v.shape[1]; }
  int64_t key_size() const { return k.shape[3]; }
  int64_t value_size() const { return v.shape[3]; }
  int64_t key_head(int64_t head) const {
    return tiled ? head % k.shape[1] : head / (heads() / k.shape[1]);
  }
};

}  // namespace foveal
