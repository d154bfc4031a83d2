#pragma once

#include <span>

#include "backends/cpu/ops/logit_kernels.hpp"
#include "foveal/engine.hpp"

namespace foveal::engine {

/// By which a logit becomes the base-2 logarithm of its token's weight.
float rate_at(double temperature);

/// The softmax of one row of logits. Nothing is sorted or copied: top-k, top-p and min-p each come
/// down to a cut in the ranking of tokens, and each question is a few vectorized passes.
class Distribution {
 public:
  /// `maxima` is scratch that grows to fit, and must outlast this.
  Distribution(std::span<const float> logits, std::vector<float>& maxima);

  /// False if the logits hold NaN or have no finite maximum. Nothing else may be asked then.
  bool exists() const;
  /// The lowest id among equals.
  int32_t likeliest() const;
  /// With a temperature above 0. Which of two tokens is preferred depends only on `key` and the
  /// difference of their logits, so a model that is nearly the same mostly draws the same token.
  int32_t draw(const Sampling& sampling, uint64_t key) const;
  Score score(int64_t token, int64_t likeliest) const;

 private:
  cpu::RankCut keep_likeliest(int64_t count) const;
  /// The next token with this logit, after the first `skipped`. There must be one.
  int32_t find(float logit, int64_t skipped) const;

  const cpu::LogitKernels& kernels_ = cpu::logit_kernels();
  cpu::LogitRow row_;
};

}  // namespace foveal::engine
