// The first rank schedules, and the others run each batch that it sends them.
#pragma once

#include "runtime/executor.hpp"

namespace foveal::engine {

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
