// What the ranks of a cluster say to each other, beside the collectives of a forward pass.
#pragma once

#include "engine/loading.hpp"

namespace foveal::engine {

/// Throws on each rank that differs from the first, and says in what.
void check_agreement(Cluster& cluster, const Checkpoint& checkpoint, const EngineOptions& options,
                     const Footprint& footprint);
/// Page numbers are common to all ranks, so all get what the poorest has room for.
void settle_memory(Cluster& cluster, MemoryPlan& plan);

/// The first rank schedules, and the others run each batch that it sends them.
class Relay {
 public:
  explicit Relay(Cluster& cluster) : cluster_(cluster) {}

  /// Executor::run on all ranks. Once a batch has failed they are out of step, and all fail.
  Executor::Outputs lead(Executor& executor, const Batch& batch, Profile* profile);
  /// Returns once the first rank calls dismiss().
  void follow(Executor& executor);
  static void dismiss(Cluster& cluster);

 private:
  void write(const Batch& batch);
  void read(Batch& batch, std::vector<std::vector<PageList>>& pages) const;

  Cluster& cluster_;
  std::vector<int64_t> words_;
  bool broken_ = false;
};

}  // namespace foveal::engine
