#pragma once

#include <algorithm>
#include <array>

namespace foveal::engine {

/// Turns a drafter's confidence in a token into the rate at which such tokens have been accepted.
class Acceptance {
 public:
  struct Claim {
    float confidence = 0;
    bool sampled = false;
    bool alternative = false;  // not its first choice
  };

  double probability(Claim claim) const {
    constexpr double kPriorTries = 3;
    const Tally& own = tallies_[index_of(claim)];
    const double honesty = std::min((first_.hits + 1) / (claimed_ + 1), 1.0);
    return (own.hits + kPriorTries * claim.confidence * honesty) / (own.tries + kPriorTries);
  }
  /// Of a first choice that has not been made yet.
  double mean() const { return first_.hits / first_.tries; }

  void observe(Claim claim, bool accepted) {
    tallies_[index_of(claim)].add(accepted);
    if (claim.alternative) return;
    first_.add(accepted);
    claimed_ = claimed_ * kMemory + claim.confidence;
  }

  /// For a drafter that has been idle: the text may have changed since.
  void doubt() {
    first_ = {first_.hits / 2, first_.tries / 2};
    claimed_ /= 2;
  }

 private:
  static constexpr double kMemory = 1 - 1.0 / 48;
  static constexpr std::array kSteps{0.1F, 0.2F, 0.3F, 0.45F, 0.6F, 0.75F, 0.88F, 0.96F};

  struct Tally {
    double hits = 0, tries = 0;

    void add(bool hit) { *this = {hits * kMemory + (hit ? 1 : 0), tries * kMemory + 1}; }
  };

  static size_t index_of(Claim claim) {
    const auto step = std::ranges::upper_bound(kSteps, claim.confidence) - kSteps.begin();
    return 4 * step + (claim.sampled ? 2 : 0) + (claim.alternative ? 1 : 0);
  }

  std::array<Tally, 4 * (kSteps.size() + 1)> tallies_{};
  Tally first_{3, 4};
  double claimed_ = 3;  // the confidence in those first choices
};

}  // namespace foveal::engine
