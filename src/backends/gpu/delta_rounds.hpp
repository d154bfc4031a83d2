// On a GPU, the gated delta rule goes token by token with the state in registers, where it is
// never written until the chunk ends. A first kernel leaves a record for each head of each token:
// its key, its query, its decay and its beta. The log has its key, its update and its decay.
#pragma once

#include <algorithm>
#include <vector>

#include "core/delta_problem.hpp"

namespace foveal::gpu {

/// Jobs that can run at once.
struct DeltaRound {
  std::vector<DeltaJob> jobs;
  int64_t longest = 0;  // tokens

  /// Of the records.
  std::array<int64_t, 4> shape(const DeltaProblem& problem) const {
    return {std::ssize(jobs), problem.heads(), longest, 2 * round_up(problem.key_size(), 16) + 4};
  }
};

inline std::vector<DeltaRound> rounds_of(std::span<const DeltaJob> jobs) {
  std::vector<DeltaRound> rounds;
  for (const DeltaJob& job : jobs) {
    if (job.round == std::ssize(rounds)) rounds.emplace_back();
    rounds[job.round].jobs.push_back(job);
    rounds[job.round].longest = std::max<int64_t>(rounds[job.round].longest, job.tokens);
  }
  return rounds;
}

}  // namespace foveal::gpu
