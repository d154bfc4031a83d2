#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "foveal/export.h"

namespace foveal {

/// Seconds, of jobs that have several tasks.
struct TaskTimes {
  double elapsed = 0;  // with the cost of timing
  double work = 0;
  double largest = 0;    // task
  double projected = 0;  // on as many cores as they had threads

  void add(const TaskTimes& other) {
    *this = {elapsed + other.elapsed, work + other.work, std::max(largest, other.largest),
             projected + other.projected};
  }
};

/// While one exists, its thread runs the tasks of each parallel job alone, and times them. That
/// projects how long they would take on more cores than there are, if memory kept up.
class TaskTimer {
 public:
  FOVEAL_INTERNAL TaskTimer();
  FOVEAL_INTERNAL ~TaskTimer();
  TaskTimer(const TaskTimer&) = delete;
  TaskTimer& operator=(const TaskTimer&) = delete;

  /// Null if this thread has none.
  FOVEAL_INTERNAL static TaskTimer* current();

  void run(int64_t tasks, int threads, const std::function<void(int64_t)>& task);

  TaskTimes times;
};

}  // namespace foveal
