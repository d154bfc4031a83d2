#pragma once

#include "core/arithmetic.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {

/// A NUMA node, and the consecutive shares of every job that its threads take.
struct NodeShares {
  int node;
  Range shares;

  /// Its part of `count` items.
  Range of(int64_t count, int64_t threads) const {
    return {count * shares.begin / threads, count * shares.end / threads};
  }
};

/// Gives each thread a share of every job, and each share a place: one core if there are as many
/// threads as cores, or else a node, in which the system finds the idle cores. Thread 0 is the
/// caller, which is never pinned: it takes a share of the place that it is in.
class FOVEAL_INTERNAL Affinity {
 public:
  Affinity() = default;
  /// `cores` are in order of node, and all within `allowed`.
  Affinity(const std::vector<os::Core>& cores, const os::CpuSet& allowed, int threads);

  int threads() const { return static_cast<int>(shares_.size()); }
  int share(int thread) const { return shares_[thread]; }
  const os::CpuSet& cpus(int thread) const { return places_[share(thread)]; }
  const std::vector<NodeShares>& nodes() const { return nodes_; }

  /// The caller is on `cpu`. Gives the thread with which it has swapped shares, or 0.
  int follow_caller(int cpu);

 private:
  std::vector<os::CpuSet> places_;  // by share
  std::vector<int> shares_;         // by thread
  std::vector<NodeShares> nodes_;
};

}  // namespace foveal::cpu
