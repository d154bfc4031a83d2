#pragma once

#include <random>
#include <unordered_map>

#include "foveal/engine.hpp"

namespace foveal::engine {

void check_sampling(const Sampling& sampling);

/// The logprob is NaN if the logits give no distribution.
Score score_of(int64_t token, std::span<const float> logits, int64_t likeliest);

/// Chooses the tokens of one completion.
class Sampler {
 public:
  explicit Sampler(const Generation& generation);

  /// Changes `logits`. Gives nothing if they hold NaN or have no finite maximum.
  std::optional<int64_t> next(std::span<float> logits);
  /// Goes on as if it had chosen this token, unless its logit is not finite.
  std::optional<int64_t> force(int64_t token, std::span<const float> logits);

 private:
  void forbid(std::span<float> logits) const;
  void penalize(std::span<float> logits) const;
  int64_t draw(std::span<const float> logits, float top);

  Sampling sampling_;
  std::map<int64_t, double> logit_bias_;
  decltype(Generation::allowed_tokens) allowed_tokens_;
  std::optional<int64_t> last_;
  std::mt19937_64 random_;
  std::unordered_map<int64_t, int64_t>
      uses_;  // in the completion; 0 for tokens of the prompt alone
};

}  // namespace foveal::engine
