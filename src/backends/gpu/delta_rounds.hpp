// The gated delta rule on a GPU. A first kernel leaves a record for each head of each token: its
// key, its query, its decay and its beta. Then a job goes one of two ways.
//
// Token by token, the state stays in registers until the chunk ends. The log has each token's key,
// update and decay.
//
// As a chunk, with S the first state, and g(i, j) the decay from after token j to after token i:
//
//   u(i)   = beta(i) (v(i) - g(i, -1) k(i) S) - sum over j < i of beta(i) g(i, j) k(i).k(j) u(j)
//   out(i) = g(i, -1) q(i) S + sum over j <= i of g(i, j) q(i).k(j) u(j)
//   last S = g(last, -1) S + sum over j of g(last, j) k(j) u(j)
//
// A second kernel adds the factors of u(j) in the first two sums to record j. In the third, a
// thread is a token, and only the substitution of u goes in order.
#pragma once

#include <algorithm>
#include <vector>

#include "core/delta_problem.hpp"

namespace foveal::gpu {

/// Jobs that can run at once.
struct DeltaRound {
  std::vector<DeltaJob> jobs;
  int64_t longest = 0;  // tokens
  bool chunked = false;

  /// Of the records.
  std::array<int64_t, 4> shape(const DeltaProblem& problem) const {
    return {std::ssize(jobs), problem.heads(), longest,
            2 * round_up(problem.key_size(), 16) + 4 + (chunked ? 2 * kDeltaChunk : 0)};
  }
};

/// If `deterministic`, all go token by token, as decode does.
inline std::vector<DeltaRound> rounds_of(std::span<const DeltaJob> jobs, bool deterministic) {
  constexpr int kLeastChunked = 16;
  std::vector<DeltaRound> rounds;
  for (const DeltaJob& job : jobs) {
    const bool chunked = !deterministic && job.log < 0 && job.tokens >= kLeastChunked;
    rounds.resize(std::max<size_t>(rounds.size(), 2 * job.round + 2));
    DeltaRound& round = rounds[2 * job.round + (chunked ? 1 : 0)];
    round.jobs.push_back(job);
    round.longest = std::max<int64_t>(round.longest, job.tokens);
    round.chunked = chunked;
  }
  std::erase_if(rounds, [](const DeltaRound& round) { return round.jobs.empty(); });
  return rounds;
}

}  // namespace foveal::gpu
