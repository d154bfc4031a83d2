// Sampling on a device, so that a token crosses to the host in place of its row of logits. It
// chooses as engine/distribution.hpp does, with the same noise. Kernels read these as whole words.
#pragma once

#include <vector>

#include "foveal/tensor.hpp"

namespace foveal {

/// The logit gains the bias, is made less likely by the factor of repetition, and loses the
/// penalty.
struct LogitEdit {
  int32_t token = 0;
  float bias = 0, repetition = 1, penalty = 0;
};

/// How the token after one row of logits is chosen.
struct Draw {
  uint32_t key[2] = {};  // of the noise
  float rate = 0;        // a token's weight is 2^(rate * logit); with 0, the likeliest is taken
  float depth = 0;       // min-p: how far a logit may lie below the highest
  float top_p = 1;
  int32_t top_k = INT32_MAX;
  int32_t first_edit = 0, end_edit = 0;  // which are in the order of their tokens
};

struct Draws {
  /// Logits that a thread sums up. A later pass skips those whose highest is too low to matter.
  static constexpr int kChunk = 64;
  /// A token is given as a float32.
  static constexpr int64_t kMostTokens = 1 << 24;

  std::vector<Draw> rows;
  std::vector<LogitEdit> edits;
};

/// A model backend that samples.
class TokenDrawer {
 public:
  virtual ~TokenDrawer() = default;

  /// Caps `logits` [rows, vocabulary] unless `cap` is 0, edits them in place, and leaves tokens in
  /// `out` [rows]. A row with NaN or with no finite maximum gives -1.
  virtual void draw_tokens(const Draws& draws, const Tensor& logits, float cap,
                           const Tensor& out) = 0;
};

}  // namespace foveal
