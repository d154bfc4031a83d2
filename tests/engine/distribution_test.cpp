#include "engine/distribution.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace foveal::engine {
namespace {

/// On a coarse grid, so that many are equal, and with some that are forbidden.
std::vector<float> random_logits(int64_t size, float spread, std::mt19937& random) {
  std::vector<float> logits(size);
  for (float& logit : logits) {
    logit = random() % 9 == 0 ? -INFINITY : spread * static_cast<float>(random() % 40) / 40;
  }
  logits[random() % size] = spread;
  return logits;
}

std::vector<int64_t> ranking(const std::vector<float>& logits) {
  std::vector<int64_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t token) { return logits[token]; });
  return order;
}

/// The definition, by sorting in float64.
std::vector<double> probabilities(const std::vector<float>& logits, const Sampling& sampling) {
  std::vector<int64_t> order = ranking(logits);
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(order)) order.resize(sampling.top_k);
  const auto weight = [&](int64_t token) {
    return std::exp((double{logits[token]} - logits[order[0]]) / sampling.temperature);
  };
  double total = 0;
  for (const int64_t token : order) total += weight(token);
  std::vector<double> shares(logits.size());
  double kept = 0;
  for (const int64_t token : order) {
    if (kept >= sampling.top_p * total || weight(token) < sampling.min_p) break;
    kept += shares[token] = weight(token);
  }
  for (double& share : shares) share /= kept;
  return shares;
}

TEST(Distribution, DrawsAsOftenAsTheDefinitionSays) {
  constexpr int kDraws = 4000;
  std::mt19937 random(1);
  std::mt19937_64 keys(2);
  std::vector<float> maxima;
  for (int round = 0; round < 24; ++round) {
    const std::vector logits =
        random_logits(round % 3 == 0 ? 7 : 300, round % 5 == 0 ? 0 : 9, random);
    const Sampling sampling{.temperature = 0.6 + round % 4 * 0.3,
                            .top_k = round % 2 * static_cast<int64_t>(1 + random() % 60),
                            .top_p = round % 4 < 2 ? 1 : 0.0137 + round / 25.0,
                            .min_p = round % 8 < 6 ? 0 : 0.11};
    const Distribution distribution(logits, maxima);
    std::vector<int> counts(logits.size());
    for (int draw = 0; draw < kDraws; ++draw) ++counts[distribution.draw(sampling, keys())];

    const std::vector<double> shares = probabilities(logits, sampling);
    double seen = 0;
    double wanted = 0;
    for (const int64_t token : ranking(logits)) {
      const double expected = shares[token] * kDraws;
      ASSERT_NEAR(counts[token], expected, expected == 0 ? 0 : 3 + 5 * std::sqrt(expected))
          << round;
      // Kolmogorov and Smirnov's test, at a level of one in a million.
      ASSERT_NEAR(seen += counts[token], wanted += expected, 2.7 * std::sqrt(kDraws)) << round;
    }
  }
}

TEST(Distribution, ScoresTheLikeliestInOrder) {
  std::mt19937 random(3);
  std::vector<float> maxima;
  for (const int64_t size : {1, 5, 255, 256, 257, 5000}) {
    const std::vector logits = random_logits(size, 30, random);
    const std::vector<double> shares = probabilities(logits, {.temperature = 1, .top_p = 2});
    const std::vector<int64_t> order = ranking(logits);
    const Distribution distribution(logits, maxima);
    EXPECT_EQ(distribution.likeliest(), order[0]);
    for (const int64_t count : {0, 1, 20, 250, 1024}) {
      const Score score = distribution.score(order[0], count);
      EXPECT_NEAR(score.logprob, std::log(shares[order[0]]), 1e-5);
      ASSERT_EQ(score.likeliest.size(), std::min(count, size));
      for (size_t place = 0; const auto& [token, logprob] : score.likeliest) {
        ASSERT_EQ(token, order[place++]);
        ASSERT_NEAR(std::exp(logprob), shares[token], 1e-5 * shares[token]);
      }
    }
  }
}

TEST(Distribution, NeedsAFiniteMaximumAndNoNan) {
  std::vector<float> maxima;
  for (const float bad : {NAN, INFINITY}) {
    for (const int64_t place : {0, 255, 299}) {
      std::vector<float> logits(300);
      logits[place] = bad;
      EXPECT_FALSE(Distribution(logits, maxima).exists());
    }
  }
  EXPECT_FALSE(Distribution(std::vector(300, -INFINITY), maxima).exists());
}

}  // namespace
}  // namespace foveal::engine
