#include <gtest/gtest.h>

#include "kv_cache/manager.hpp"

namespace foveal::engine {
namespace {

constexpr Footprint::Pool kWhole{.window = kMaxPosition, .size = 100, .page_bytes = 10};

/// Gives how many of the tokens were cached.
int64_t read_prompt(KvCacheManager& manager, Allocation own, const std::vector<int64_t>& tokens) {
  manager.match_prefix(own, tokens);
  const int64_t cached = own.length;
  manager.commit(own, manager.reserve(own, std::ssize(tokens) - cached));
  EXPECT_EQ(own.length, std::ssize(tokens));
  manager.share_prefix(own, tokens);
  manager.release(own);
  return cached;
}

TEST(KvCacheManager, ARingsPageListStaysBounded) {
  KvCacheManager manager(std::array{Footprint::Pool{.window = 200, .keep = 4, .size = 20}},
                         1 << 30);
  Allocation own = manager.start();
  while (own.length < 1'000'000) manager.commit(own, manager.reserve(own, 100));
  EXPECT_LE(own.pages[0].pages.capacity(), 32);
  EXPECT_EQ(own.pages[0].end(), ceil_div(own.length, kPageSize));
  EXPECT_EQ(own.pages[0][0], 0);
}

TEST(KvCacheManager, EqualTokensWithOtherSaltsDoNotMatch) {
  KvCacheManager manager(std::array{kWhole}, 1000);
  const std::vector<int64_t> tokens(4 * kPageSize + 1);
  const auto read_with = [&](std::map<int64_t, std::string> salts) {
    Allocation own = manager.start();
    own.salts = std::move(salts);
    return read_prompt(manager, own, tokens);
  };
  EXPECT_EQ(read_with({{130, "a cat"}}), 0);
  EXPECT_EQ(read_with({{130, "a cat"}}), 4 * kPageSize);
  EXPECT_EQ(read_with({{130, "a dog"}}), 2 * kPageSize);
  EXPECT_EQ(read_with({{131, "a cat"}}), 2 * kPageSize);
  EXPECT_EQ(read_with({}), 2 * kPageSize);
}

TEST(KvCacheManager, TwoOfThemShareOneBudget) {
  MemoryBudget budget = 30 * kWhole.page_bytes;
  const auto touched = [](const KvCacheManager& manager) { return manager.pools()[0].evictable(); };
  KvCacheManager first(std::array{kWhole}, 4 * kPageSize, &budget);
  {
    KvCacheManager second(std::array{kWhole}, 4 * kPageSize, &budget);
    for (int64_t token = 0; token < 40; ++token) {
      for (KvCacheManager* manager : {&first, &second}) {
        read_prompt(*manager, manager->start(), std::vector(3 * kPageSize, token));
      }
    }
    EXPECT_EQ(std::pair(touched(first), touched(second)), std::pair(int64_t{15}, int64_t{15}));
    KvCacheManager late(std::array{kWhole}, 4 * kPageSize, &budget);
    EXPECT_EQ(late.pools()[0].available(), kWhole.size / 8);
    KvCacheManager wide(std::array{kWhole}, 20 * kPageSize, &budget);
    EXPECT_EQ(wide.pools()[0].available(), 20);  // one context
  }
  EXPECT_EQ(first.pools()[0].available(), 30);
}

}  // namespace
}  // namespace foveal::engine
