#include "engine/scheduler.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace foveal {
namespace {

/// A stand-in model that always favours token 0.
std::vector<Progress> advance(Scheduler& scheduler) {
  std::vector<float> logits(scheduler.schedule().outputs.size());
  return scheduler.commit(logits, 1);
}

TEST(Scheduler, RepliesKeepFlowingBesideALongPrompt) {
  Scheduler scheduler(100, 3000);
  scheduler.submit({.prompt = {0}});
  scheduler.submit({.prompt = std::vector<int64_t>(2000)});
  for (int64_t step = 1; step <= 3; ++step) {
    const std::vector<Progress> report = advance(scheduler);
    ASSERT_EQ(report.size(), 2);
    EXPECT_TRUE(report[0].token);
    EXPECT_EQ(report[1].prefilled, step * (Step::kMaxTokens - 1));
  }
}

TEST(Scheduler, ACrowdedCacheFinishesEveryoneAndLeaksNoPage) {
  Scheduler scheduler(4, 128);
  for (int64_t length = 1; length < 80; length += 8) {
    scheduler.submit({.prompt = std::vector<int64_t>(length), .max_tokens = 40});
  }
  advance(scheduler);
  scheduler.cancel(1);
  std::vector<int64_t> finished;
  for (auto report = advance(scheduler); !report.empty(); report = advance(scheduler)) {
    for (const Progress& progress : report) {
      if (progress.finish == Finish::kLength) finished.push_back(progress.id);
    }
  }
  std::ranges::sort(finished);
  EXPECT_EQ(finished, (std::vector<int64_t>{0, 2, 3, 4, 5, 6, 7, 8, 9}));
  EXPECT_EQ(scheduler.pool().available(), 4);
}

}  // namespace
}  // namespace foveal
