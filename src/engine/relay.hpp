// The first rank schedules, and the others run each step that it sends them.
#pragma once

#include <atomic>

#include "model/model.hpp"

namespace foveal {

class Relay {
 public:
  explicit Relay(Cluster& cluster) : cluster_(cluster) {}

  /// Model::forward on all ranks. Once a step has failed they are out of step, and all fail.
  std::span<float> lead(Model& model, const Step& step, Profile* profile);
  /// Returns once the first rank calls dismiss().
  void follow(Model& model);
  static void dismiss(Cluster& cluster);

  bool broken() const { return broken_; }

 private:
  void write(const Step& step);
  void read(Step& step, std::vector<PageLists>& pages) const;

  Cluster& cluster_;
  std::vector<int64_t> words_;
  std::atomic<bool> broken_ = false;
};

}  // namespace foveal
