#pragma once

#include <unordered_map>

#include "core/draws.hpp"
#include "foveal/engine.hpp"

namespace foveal::engine {

class Distribution;

void check_sampling(const Sampling& sampling);

/// Chooses the tokens of one completion.
class Sampler {
 public:
  struct Choice {
    int64_t token;
    float confidence;
  };

  explicit Sampler(const Generation& generation);

  /// Whether next() calls the user's code.
  bool is_constrained() const { return allowed_tokens_ != nullptr; }
  bool is_random() const { return sampling_.temperature > 0; }
  bool changes_logits() const { return is_constrained() || !logit_bias_.empty() || penalizes(); }

  /// Gives nothing if the logits hold NaN or have no finite maximum.
  std::optional<int64_t> next(std::span<float> logits);
  /// Goes on as if it had chosen this token, unless its logit is not finite.
  std::optional<int64_t> force(int64_t token, std::span<const float> logits);
  /// Whether plan() can tell how it chooses.
  bool can_plan() const;
  /// Adds how it would choose, once it had chosen the tokens `ahead`.
  void plan(std::span<const int64_t> ahead, Draws& draws) const;
  /// Goes on with the token that such a draw gave.
  std::optional<int64_t> take(int64_t token);
  /// What it would choose from a drafter's logits, `ahead` tokens after the next, and then failing
  /// that. The random numbers are those that it will use there. The logits may be too few.
  std::vector<Choice> guess(std::span<float> logits, int64_t ahead);
  /// The logprob is NaN if the logits give no distribution.
  Score score(int64_t token, std::span<const float> logits, int64_t likeliest);

 private:
  bool penalizes() const;
  double penalty_for(int64_t uses) const;
  void forbid(std::span<float> logits) const;
  void bias_and_penalize(std::span<float> logits) const;
  int64_t choose(const Distribution& distribution, int64_t ahead) const;

  Sampling sampling_;
  std::map<int64_t, double> logit_bias_;
  decltype(Generation::allowed_tokens) allowed_tokens_;
  uint64_t seed_;
  int64_t chosen_ = 0;
  std::optional<int64_t> last_;
  /// In the completion; 0 for tokens of the prompt alone. Empty if there are no penalties.
  std::unordered_map<int64_t, int64_t> uses_;
  std::vector<float> maxima_;
};

}  // namespace foveal::engine
