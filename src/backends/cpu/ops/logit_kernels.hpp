// What each target compiles for sampling: passes over one row of logits.
#pragma once

#include <cstdint>
#include <limits>

namespace foveal::cpu {

/// A pass skips each block of this many logits whose maximum is too low to matter.
inline constexpr int64_t kLogitBlock = 256;

struct LogitRow {
  const float* logits;
  int64_t size;
  const float* maxima;  // of each block
  float top;
  float rate;  // a token's weight is 2^((logit - top) * rate)
};

/// Tokens rank by logit, and the lower id first among equals. This keeps those that rank before
/// `token` would, if it had `logit`.
struct RankCut {
  float logit = -std::numeric_limits<float>::infinity();
  int32_t token = 0;
};

struct LogitPartition {
  int64_t above;
  float least_above;
  float greatest_other;
};

struct LogitKernels {
  /// Sets logit t to minus infinity unless bit t % 8 of byte t / 8 is set. Reads a byte too many.
  void (*forbid)(const uint8_t* allowed, int64_t size, float* logits);
  /// Fills `maxima`, and gives the greatest. It is NaN if any logit is.
  float (*find_maxima)(const float* logits, int64_t size, float* maxima);
  LogitPartition (*partition)(const LogitRow& row, float pivot);
  double (*total_weight)(const LogitRow& row, RankCut cut);
  /// The token with the greatest log weight plus Gumbel noise, which is a hash of `key` and its id.
  /// `best` is any token that the cut keeps: the likelier, the faster.
  int32_t (*gumbel_max)(const LogitRow& row, RankCut cut, uint64_t key, int32_t best);
};

const LogitKernels& logit_kernels();

}  // namespace foveal::cpu
