#include "backends/cpu/thread_pool.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <latch>
#include <thread>
#include <vector>

#include "core/interrupt.hpp"
#include "core/task_timer.hpp"
#include "foveal/runtime.hpp"
#include "support/errors.hpp"

namespace foveal::cpu {
namespace {

TEST(ThreadPool, RunsEachTaskOnceForSeveralCallers) {
  std::vector<std::atomic<int>> counts(100);
  std::vector<std::thread> callers;
  for (const int threads : {1, 2, 5, 9}) {
    callers.emplace_back([&, threads] {
      for (int round = 0; round < 50; ++round) {
        parallel_for(100, threads, [&](int64_t task, Worker worker) {
          counts[task] += worker.index() < threads ? 1 : 0;
        });
        parallel_for<Deal::kInRuns>(100, threads, [&](int64_t task, Worker) { ++counts[task]; });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (const auto& count : counts) EXPECT_EQ(count, 400);
}

TEST(ThreadPool, PinsItsWorkersButNotTheCaller) {
  const os::CpuSet allowed = os::allowed_cpus();
  const std::vector<os::Core> cores = os::performance_cores(allowed);
  if (cores.size() < 2 || os::current_cpu() < 0) GTEST_SKIP() << "needs two cores, and affinity";
  const int count = static_cast<int>(cores.size());
  set_threads(count);
  std::vector<os::CpuSet> masks(count);
  std::latch all_came(count);
  parallel_for(count, count, [&](int64_t, Worker worker) {
    masks[worker.index()] = os::allowed_cpus();
    all_came.arrive_and_wait();
  });
  set_threads(0);
  EXPECT_EQ(masks[0], allowed);
  for (int worker = 1; worker < count; ++worker) {
    EXPECT_EQ(std::ranges::count(cores, masks[worker], &os::Core::cpus), 1);
    EXPECT_EQ(std::ranges::count(masks, masks[worker]), 1);
  }
}

TEST(ThreadPool, ATimerRunsTasksInOrderOnItsOwnThread) {
  TaskTimer timer;
  std::vector<int64_t> order;
  parallel_for(3, 64, [&](int64_t task, Worker) { order.push_back(task); });
  EXPECT_EQ(order, (std::vector<int64_t>{0, 1, 2}));
  EXPECT_GT(timer.times.projected, timer.times.largest);
  EXPECT_LE(timer.times.largest, timer.times.work);
  EXPECT_LE(timer.times.work, timer.times.elapsed);
}

TEST(ThreadPool, StopsWhenInterrupted) {
  const InterruptScope scope([]() noexcept { return true; });
  EXPECT_TRUE(test::refuses(
      [] {
        parallel_for(2, 1, [](int64_t, Worker worker) {
          while (!worker.interrupted()) std::this_thread::yield();
        });
      },
      {"interrupted"}));
}

TEST(ThreadPool, LeavesTheRoundingModeAsItWas) {
  std::fesetround(FE_UPWARD);
  volatile float tiny = 1e-10F;
  volatile float inside = 0;
  parallel_for(1, 1, [&](int64_t, Worker) { inside = 1 + tiny; });
  const volatile float after = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(inside, 1);
  EXPECT_GT(after, 1);
}

}  // namespace
}  // namespace foveal::cpu
