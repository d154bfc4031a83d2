#pragma once

#include <random>
#include <unordered_map>

#include "foveal/engine.hpp"

namespace foveal {

void check_sampling(const Sampling& sampling);

/// Chooses the tokens of one reply.
class Sampler {
 public:
  Sampler(const Sampling& sampling, std::span<const int64_t> prompt);

  /// Changes `logits`. Gives nothing if they hold NaN or have no finite maximum.
  std::optional<int64_t> next(std::span<float> logits);

 private:
  void penalize(std::span<float> logits) const;
  int64_t draw(std::span<const float> logits, float top);

  Sampling sampling_;
  std::mt19937_64 random_;
  std::unordered_map<int64_t, int64_t> uses_;  // in the reply; 0 for tokens of the prompt alone
};

}  // namespace foveal
