#include "engine/scheduler.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "engine/drafters/ngram.hpp"

namespace foveal::engine {
namespace {

using Tokens = std::vector<int64_t>;

constexpr int64_t kVocabulary = 4;
constexpr int64_t kPoison = 3;  // a token that makes all later logits NaN, and is never sampled

uint64_t mix(uint64_t hash, int64_t token) { return (hash + token + 1) * 0x9e3779b97f4a7c15; }

/// Mostly a cycle, so that draft tokens are proposed, and are sometimes wrong.
int64_t next_token(uint64_t hash, int64_t last) {
  return hash >> 61 == 0 ? last : (last + 1) % kPoison;
}

Tokens solitary_completion(const Tokens& prompt, int64_t count) {
  uint64_t hash = std::accumulate(prompt.begin(), prompt.end(), uint64_t{0}, mix);
  Tokens reply;
  for (int64_t last = prompt.back(); std::ssize(reply) < count; hash = mix(hash, last)) {
    last = reply.emplace_back(next_token(hash, last));
  }
  return reply;
}

/// Knows the stand-in model's cycle, or else is always wrong, and takes a tenth of its time.
class StandInDrafter final : public Drafter {
 public:
  explicit StandInDrafter(bool useful) : useful_(useful) {}

  void extend(Requests requests) override {
    ++passes;
    for (Request* request : requests) {
      const int64_t last = request->token_at(request->length() + request->draft.depth() - 1);
      propose(*request,
              {{{(last + (useful_ ? 1 : 2)) % kPoison, 0.8F}, {useful_ ? last : kPoison, 0.2F}}});
    }
  }
  void forget(const Request& /*request*/) noexcept override {}
  double seconds(int64_t /*requests*/) const override { return 0.1; }

  int64_t passes = 0;

 private:
  bool useful_;
};

/// A stand-in model. A slot holds a hash of all tokens up to its own, and the one before that.
class World {
 public:
  World(const std::vector<Footprint::Pool>& pools, const Tokens& sizes, int64_t context,
        std::unique_ptr<Drafter> neural = {}, int64_t fixed_depth = 0)
      : footprint_(footprint_of(pools, sizes)),
        kv_cache_(footprint_.pools, context),
        scheduler(kv_cache_, footprint_, context, 0,
                  {kv_cache_, footprint_, neural ? nullptr : std::make_unique<NgramDrafter>(),
                   std::move(neural), fixed_depth}) {
    for (const int64_t size : sizes) slots_.emplace_back(size * kPageSize);
  }

  std::vector<Progress> advance(double seconds = 1e-3) {
    return advance([&](int64_t) { return seconds; });
  }
  std::vector<Progress> advance(const std::function<double(int64_t)>& seconds_for_rows) {
    const Batch& batch = scheduler.schedule();
    const double seconds = seconds_for_rows(batch.size());
    elapsed += seconds;
    branches += std::ssize(batch.branches());
    computed += batch.size();
    std::vector<Slot> results;
    for (const Batch::Sequence& part : batch.sequences) {
      for (size_t pool = 0; part.trunk >= 0 && pool < slots_.size(); ++pool) {
        const int64_t first = round_down(part.cached, kPageSize);
        std::copy_n(&slots_[pool].at(batch.sequences[part.trunk].pages[pool].slot(first)),
                    kPageSize, &slots_[pool].at(part.pages[pool].slot(first)));
      }
      for (int64_t index = part.cached; index < part.indices().end; ++index) {
        const Slot before = index == 0 ? Slot{} : slots_[0].at(part.pages[0].slot(index - 1));
        const int64_t token = batch.tokens[results.size()].id;
        results.push_back(
            {mix(before.hash, token), before.hash, before.poisoned || token == kPoison});
        for (size_t pool = 0; pool < slots_.size(); ++pool)
          slots_[pool].at(part.pages[pool].slot(index)) = results.back();
      }
    }
    std::vector<float> logits;
    for (const Batch::Sequence& part : batch.sequences) {
      check_visible(part, results[part.rows.begin].hash);
      for (int64_t output = part.rows.end - part.outputs; output < part.rows.end; ++output) {
        const Slot& result = results[output];
        const auto row = logits.insert(logits.end(), kVocabulary, result.poisoned ? NAN : 0);
        row[next_token(result.hash, batch.tokens[output].id)] += 1;
      }
    }
    return scheduler.commit(logits, {}, kVocabulary, seconds);
  }

  bool all_pages_are_free() const {
    return std::ranges::none_of(kv_cache_.pools(), &PagePool::used);
  }

 private:
  struct Slot {
    uint64_t hash = 0;
    uint64_t earlier = 0;
    bool poisoned = false;
  };

  static Footprint footprint_of(std::vector<Footprint::Pool> pools, const Tokens& sizes) {
    for (size_t pool = 0; pool < pools.size(); ++pool) pools[pool].size = sizes[pool];
    return {.layer_operations = 1'000'000, .pools = pools};
  }

  /// Every slot that the first token sees must be of its own sequence.
  void check_visible(const Batch::Sequence& part, uint64_t own) const {
    for (size_t pool = 0; pool < slots_.size(); ++pool) {
      const Footprint::Pool& shape = footprint_.pools[pool];
      uint64_t hash = own;
      const int64_t first = std::max<int64_t>(part.cached - shape.window + 1, 0);
      for (int64_t position = part.cached; position >= first; --position) {
        const Slot& slot = slots_[pool].at(part.pages[pool].slot(position));
        ASSERT_EQ(slot.hash, hash);
        hash = slot.earlier;
      }
      if (shape.keep > 0) {
        ASSERT_EQ(slots_[pool].at(part.pages[pool].slot(0)).earlier, 0);
      }
    }
  }

  Footprint footprint_;
  KvCacheManager kv_cache_;
  std::vector<std::vector<Slot>> slots_;

 public:
  Scheduler scheduler;
  int64_t computed = 0, branches = 0;
  double elapsed = 0;
};

Generation greedy(Tokens prompt, int64_t max_tokens) {
  return {.prompt = std::move(prompt), .sampling = {.temperature = 0}, .max_tokens = max_tokens};
}

const Footprint::Pool kFull{.window = kMaxPosition};

TEST(Scheduler, DecodingGoesOnBesideALongPromptWhoseChunksFollowTheClock) {
  World world({kFull}, {100}, 5000);
  world.scheduler.submit(greedy({0}, 100));
  world.advance();
  world.scheduler.submit(greedy(Tokens(4000), 1));
  Tokens prefilled;
  for (int step = 0; step < 3; ++step) {
    const std::vector<Progress> report = world.advance(1);
    ASSERT_EQ(report.size(), 2);
    EXPECT_TRUE(report[0].token);
    prefilled.push_back(report[1].prefilled);
  }
  EXPECT_LT(prefilled[1] - prefilled[0], prefilled[0] / 5);
}

TEST(Scheduler, ARepeatedPrefixIsNotComputedAgain) {
  for (const Footprint::Pool& second : {kFull, Footprint::Pool{.window = 100}}) {
    World world({kFull, second}, {100, 100}, 5000);
    for (int64_t ending = 0; ending < 3; ++ending) {
      Tokens prompt(4000);
      prompt.resize(4020, ending);
      world.computed = 0;
      world.scheduler.submit(greedy(prompt, 1));
      while (!world.advance().empty()) continue;
      EXPECT_EQ(world.computed, ending == 0 ? 4020 : 4020 % kPageSize);
    }
  }
}

TEST(Scheduler, RandomTrafficThroughATinyCacheGivesSolitaryCompletionsAndLeaksNoPage) {
  constexpr int64_t kContext = 400;
  const std::vector<std::vector<Footprint::Pool>> layouts{
      {kFull},
      {kFull, {.window = 70}},
      {{.window = kPageSize + 1, .slack = kPageSize},
       {.window = 1, .slack = 0},
       kFull},  // recurrent
      {{.window = 90, .keep = 4}, {.window = 5, .keep = 4}}};
  int runs_with_branches = 0;
  for (int seed = 0; seed < 80; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
    const auto& pools = layouts[seed % layouts.size()];
    Tokens sizes;
    for (const Footprint::Pool& pool : pools)
      sizes.push_back(pool.pages(kContext) + below(seed / 4 % 2 ? 2 : 12));
    const bool trees = seed / 8 % 2 == 1;
    World world(pools, sizes, kContext, trees ? std::make_unique<StandInDrafter>(true) : nullptr,
                trees ? 5 : 0);

    std::vector<Tokens> histories{{}};
    std::map<int64_t, Tokens> expected;  // what is still to come; nothing if it is poisoned
    for (int64_t step = 0, arrivals = 25; arrivals > 0 || !expected.empty(); ++step) {
      ASSERT_LT(step, 10'000);
      if (arrivals > 0 && below(6) == 0) {
        --arrivals;
        Tokens prompt = histories[below(std::ssize(histories))];
        prompt.resize(std::min<int64_t>(std::ssize(prompt), below(400)));
        for (int64_t more = 1 + below(150); more > 0; --more) prompt.push_back(below(kPoison));
        prompt.resize(std::min<int64_t>(std::ssize(prompt), 330));
        const Tokens reply = solitary_completion(prompt, 1 + below(70));
        const bool poisoned = below(8) == 0;
        histories.push_back(prompt);
        histories.back().insert(histories.back().end(), reply.begin(), reply.end());
        if (poisoned) prompt[below(std::ssize(prompt))] = kPoison;
        expected[world.scheduler.submit(greedy(prompt, std::ssize(reply)))] =
            poisoned ? Tokens{} : reply;
      }
      if (!expected.empty() && below(40) == 0) {
        const auto victim = std::next(expected.begin(), below(std::ssize(expected)));
        world.scheduler.cancel(victim->first);
        expected.erase(victim);
      }
      if (below(10) == 0) world.scheduler.schedule();  // a step that is interrupted
      for (const Progress& progress : world.advance(below(2) == 0 ? 1e-3 : 1)) {
        Tokens& rest = expected.at(progress.id);
        if (progress.token) {
          ASSERT_FALSE(rest.empty());
          ASSERT_EQ(progress.token, rest.front());
          rest.erase(rest.begin());
        }
        if (progress.finish == Finish::kNone) continue;
        ASSERT_TRUE(rest.empty());
        ASSERT_EQ(progress.finish, progress.token ? Finish::kLength : Finish::kNotFinite);
        expected.erase(progress.id);
      }
    }
    EXPECT_TRUE(world.all_pages_are_free());
    if (world.branches > 0) ++runs_with_branches;
  }
  // Of the 40 with a drafter. The clock is random, so a few find that a branch does not pay.
  EXPECT_GE(runs_with_branches, 35);
}

/// By a made-up clock, over one token a step.
double speedup(bool useful, int64_t clients,
               const std::function<double(int64_t)>& seconds_for_rows) {
  constexpr int64_t kTokens = 1000;
  auto owned = std::make_unique<StandInDrafter>(useful);
  const StandInDrafter& drafter = *owned;
  World world({kFull}, {400}, 5000, std::move(owned));
  for (int64_t client = 0; client < clients; ++client)
    world.scheduler.submit(greedy(Tokens(1 + client), kTokens));
  while (!world.advance(seconds_for_rows).empty()) continue;
  return kTokens * seconds_for_rows(clients) /
         (world.elapsed + 0.1 * static_cast<double>(drafter.passes));
}

TEST(Speculator, GainsWhereRowsAreCheapAndLosesNothingWhereTheyAreNot) {
  const auto free_until = [](double rows) {
    return [=](int64_t own) { return std::max(1.0, static_cast<double>(own) / rows); };
  };
  // With 7 in 8 accepted, a fixed depth gives at most 3.1 and 2.5.
  EXPECT_GT(speedup(true, 1, free_until(64)), 2.9);
  EXPECT_GT(speedup(true, 1, free_until(4)), 2.3);
  EXPECT_GT(speedup(true, 1, [](int64_t rows) { return rows == 1 ? 1.0 : 2.0; }), 1.7);
  EXPECT_GT(speedup(true, 1, free_until(1)), 0.97);
  EXPECT_GT(speedup(true, 16, free_until(8)), 0.97);
  EXPECT_GT(speedup(false, 1, free_until(8)), 0.97);
}

}  // namespace
}  // namespace foveal::engine
