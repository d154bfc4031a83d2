// Where the time of some steps went.
#pragma once

#include <algorithm>
#include <chrono>
#include <string_view>
#include <utility>
#include <vector>

#include "core/task_timer.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct OpRecord {
  std::string_view name;
  DType dtype = DType::kFloat32;  // that its dots multiply
  double operations = 0;
  double bytes = 0;  // that must come from memory
  double seconds = 0;
  TaskTimes tasks{};  // with a TaskTimer
};

using Profile = std::vector<OpRecord>;

/// Runs `op` and, given a profile, adds it to the record of that name.
template <class Op>
void record(Profile* profile, const OpRecord& work, const Op& op) {
  if (profile == nullptr) return op();
  const auto start = std::chrono::steady_clock::now();
  op();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  auto found = std::ranges::find(*profile, work.name, &OpRecord::name);
  if (found == profile->end()) found = profile->insert(found, {work.name, work.dtype});
  found->operations += work.operations;
  found->bytes += work.bytes;
  found->seconds += taken.count();
  if (TaskTimer* timer = TaskTimer::current()) found->tasks.add(std::exchange(timer->times, {}));
}

}  // namespace foveal
