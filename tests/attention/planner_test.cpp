#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "foveal/plan.hpp"
#include "support/errors.hpp"

namespace foveal::test {
namespace {

std::vector<WorkItem> items_for(const std::vector<std::pair<int64_t, int64_t>>& requests,
                                const Heads& heads, const Schedule& schedule) {
  std::vector<int64_t> queries{0};
  std::vector<int64_t> keys{0};
  for (const auto& [own_queries, own_keys] : requests) {
    queries.push_back(queries.back() + own_queries);
    keys.push_back(keys.back() + own_keys);
  }
  return AttentionPlan({Tensor::of(queries), RaggedKeys{Tensor::of(keys)}}, heads, {.causal = true},
                       schedule)
      .work_items();
}

/// The mean load over the largest, when each item goes to the thread that is free first.
double balance(const std::vector<WorkItem>& items, int threads) {
  std::vector<int64_t> loads(threads);
  for (const WorkItem& item : items)
    *std::ranges::min_element(loads) += item.heads * item.rows * item.keys;
  return static_cast<double>(std::reduce(loads.begin(), loads.end())) /
         static_cast<double>(threads * std::ranges::max(loads));
}

TEST(Planner, BalancesOneLongRequestAmongShortOnes) {
  std::vector<std::pair<int64_t, int64_t>> requests(31, {1, 1000});
  requests.emplace_back(1, 100'000);
  EXPECT_GT(balance(items_for(requests, {32, 8, 128}, {.threads = 64}), 64), 0.9);
}

TEST(Planner, BalancesFewerHeadsThanThreads) {
  EXPECT_GT(balance(items_for({{1, 65'536}}, {8, 1, 128}, {.threads = 64}), 64), 0.9);
  EXPECT_GT(balance(items_for({{4096, 4096}}, {9, 3, 64}, {.threads = 64}), 64), 0.9);
  EXPECT_GT(balance(items_for({{128, 8192}}, {32, 8, 128}, {.threads = 64}), 64), 0.9);
}

TEST(Planner, SplitsAtMultiplesOfTheChunkSizeOrNotAtAll) {
  const auto split = items_for({{1, 50'000}}, {4, 1, 128}, {.chunk_size = 3000, .threads = 8});
  EXPECT_GE(split.size(), 8);
  for (const WorkItem& item : split) EXPECT_EQ(item.first_key % 3000, 0);
  EXPECT_EQ(items_for({{1, 50'000}}, {4, 1, 128}, {.split_kv = false, .threads = 8}).size(), 1);
}

TEST(Planner, LeavesNoItemEmpty) {
  for (int64_t queries = 1; queries < 64; ++queries) {
    for (const WorkItem& item : items_for({{queries, 300}}, {14, 2, 64}, {.threads = 16})) {
      ASSERT_GT(item.rows, 0) << queries;
    }
  }
}

TEST(Planner, PadsToAFixedSize) {
  for (const int64_t size : {3, 500}) {
    const auto items =
        items_for({{1, 50'000}, {1, 9}}, {4, 1, 128}, {.padded_items = size, .threads = 8});
    ASSERT_EQ(items.size(), size);
    int64_t keys = 0;
    for (const WorkItem& item : items) keys += item.valid ? item.keys : 0;
    EXPECT_EQ(keys, 50'009);
  }
  EXPECT_TRUE(refuses([] { items_for({{1, 9}, {1, 9}}, {4, 1, 128}, {.padded_items = 1}); },
                      {"padded_items is 1", "at least 2"}));
}

}  // namespace
}  // namespace foveal::test
