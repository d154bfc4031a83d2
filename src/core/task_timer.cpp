#include "core/task_timer.hpp"

#include <algorithm>
#include <chrono>
#include <vector>

namespace foveal {
namespace {

/// Assumed, to start and end a job: some ten cache lines that cross a large chip in turn.
constexpr double kHandoverSeconds = 2e-6;

thread_local TaskTimer* current_timer = nullptr;

}  // namespace

TaskTimer::TaskTimer() { current_timer = this; }
TaskTimer::~TaskTimer() { current_timer = nullptr; }
TaskTimer* TaskTimer::current() { return current_timer; }

void TaskTimer::run(int64_t tasks, int threads, const std::function<void(int64_t)>& task) {
  using Clock = std::chrono::steady_clock;
  const auto since = [](Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  };
  const auto job_start = Clock::now();
  std::vector<double> busy_until(threads);
  for (int64_t index = 0; index < tasks; ++index) {
    const auto start = Clock::now();
    task(index);
    const double seconds = since(start);
    *std::ranges::min_element(busy_until) += seconds;
    times.work += seconds;
    times.largest = std::max(times.largest, seconds);
  }
  times.projected += std::ranges::max(busy_until) + kHandoverSeconds;
  times.elapsed += since(job_start);
}

}  // namespace foveal
