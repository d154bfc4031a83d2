#include "backends/cpu/affinity.hpp"

#include <map>

namespace foveal::cpu {

Affinity::Affinity(const std::vector<os::Core>& cores, const os::CpuSet& allowed, int threads) {
  std::map<std::pair<int, int>, os::CpuSet> node_cpus;  // and by processor group
  for (const os::Core& core : cores) node_cpus[{core.node, core.group}] |= core.cpus;
  for (int share = 0; share < threads; ++share) {
    const os::Core core =
        cores.empty() ? os::Core{0, allowed} : cores[share * cores.size() / threads];
    places_.push_back(threads == std::ssize(cores) ? core.cpus
                      : node_cpus.size() > 1       ? node_cpus[{core.node, core.group}]
                                                   : allowed);
    shares_.push_back(share);
    if (nodes_.empty() || nodes_.back().node != core.node)
      nodes_.push_back({core.node, {share, share}});
    ++nodes_.back().shares.end;
  }
}

int Affinity::follow_caller(int cpu) {
  for (int thread = 0; cpu >= 0 && thread < threads(); ++thread) {
    if (!cpus(thread)[cpu]) continue;
    std::swap(shares_[0], shares_[thread]);
    return thread;
  }
  return 0;
}

}  // namespace foveal::cpu
