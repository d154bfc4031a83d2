#include "backends/cpu/thread_pool.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <thread>
#include <vector>

#include "core/interrupt.hpp"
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
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  for (const auto& count : counts) EXPECT_EQ(count, 200);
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
