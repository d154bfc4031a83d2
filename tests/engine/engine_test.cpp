// Runs a whole model under the sanitizers and on Arm. tests/python compares it with transformers.
#include "foveal/engine.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "core/scope_exit.hpp"
#include "engine/tiny_model.hpp"
#include "foveal/runtime.hpp"
#include "support/allocations.hpp"
#include "support/errors.hpp"

namespace foveal {
namespace {

using test::TinyModel;

std::vector<int64_t> reply_of(Engine& engine, const std::vector<int64_t>& prompt) {
  std::vector<int64_t> reply;
  engine.generate({.prompt = prompt, .sampling = {.temperature = 0}, .max_tokens = 30},
                  [&](const Progress& progress) {
                    if (progress.token) reply.push_back(*progress.token);
                    return true;
                  });
  return reply;
}

TEST_F(TinyModel, DecodingAgreesWithPrefill) {
  Engine engine(folder);
  std::vector<int64_t> tokens(kVocabulary);
  std::iota(tokens.begin(), tokens.end(), 0);
  engine.submit({.prompt = {3}, .sampling = {.top_k = 9, .top_p = 0.9}, .max_tokens = 20});
  const std::vector<int64_t> reply = reply_of(engine, tokens);
  tokens.insert(tokens.end(), reply.begin(), reply.end());
  EXPECT_EQ(engine.step().size(), 20);  // kept for its own caller
  ASSERT_EQ(tokens.size(), kVocabulary + 30);
  const std::vector<float> logits = engine.logits(tokens);
  for (size_t place = kVocabulary; place < tokens.size(); ++place) {
    const auto row = std::span(logits).subspan((place - 1) * kVocabulary, kVocabulary);
    EXPECT_EQ(std::ranges::max_element(row) - row.begin(), tokens[place]);
  }
}

TEST_F(TinyModel, LogitsFromACallbackAdvanceNoGeneration) {
  Engine engine(folder);
  const std::vector<int64_t> wanted = reply_of(engine, {1, 2, 3});
  std::vector<int64_t> reply;
  engine.generate({.prompt = {1, 2, 3}, .sampling = {.temperature = 0}, .max_tokens = 30},
                  [&](const Progress& progress) {
                    reply.push_back(progress.token.value_or(-1));
                    return engine.logits(reply).size() == reply.size() * kVocabulary;
                  });
  EXPECT_EQ(reply, wanted);
}

TEST_F(TinyModel, ForcedTokensAreDecodedWithTheLogitsOfAPrompt) {
  Engine engine(folder);
  std::vector<float> logits;
  std::vector<int64_t> tokens{1, 2, 3};
  engine.generate({.prompt = tokens, .max_tokens = 4, .logits_from = 1, .forced_tokens = {9, 8, 7}},
                  [&](const Progress& progress) {
                    tokens.push_back(progress.token.value_or(-1));
                    logits.insert(logits.end(), progress.logits.begin(), progress.logits.end());
                    return true;
                  });
  tokens.pop_back();  // which was sampled
  ASSERT_EQ(tokens, (std::vector<int64_t>{1, 2, 3, 9, 8, 7}));
  const std::vector<float> wanted = engine.logits(tokens);
  EXPECT_EQ(logits, std::vector(wanted.begin() + kVocabulary, wanted.end()));
}

/// Under ThreadSanitizer, this is what finds races between the engines, the pool and the kernels.
TEST_F(TinyModel, EnginesOnSeveralThreadsShareThePool) {
  std::vector<int64_t> prompt(1300);
  std::ranges::generate(prompt, [&] { return random() % kVocabulary; });
  const auto run = [&] {
    Engine engine(folder);
    engine.submit({.prompt = {3}, .max_tokens = 40});
    std::thread checker([&] { engine.check({.prompt = prompt}); });
    const std::vector<int64_t> reply = reply_of(engine, prompt);
    checker.join();
    return reply;
  };
  const ScopeExit restoring([] { set_threads(0); });
  set_threads(1);
  const std::vector<int64_t> wanted = run();
  set_threads(4);
  std::array<std::future<std::vector<int64_t>>, 3> replies;
  for (auto& reply : replies) reply = std::async(std::launch::async, run);
  for (auto& reply : replies) EXPECT_EQ(reply.get(), wanted);
}

TEST_F(TinyModel, AFailedAllocationEndsOneGenerationAtMost) {
  const std::array prompts{std::vector<int64_t>(70, 1), std::vector<int64_t>(75, 1),
                           std::vector<int64_t>{2}};
  const auto run = [&](int64_t spared, bool& sprung) {
    Engine engine(folder, {.cache_bytes = 1 << 20});
    for (const auto& prompt : prompts) {
      engine.submit({.prompt = prompt, .sampling = {.temperature = 0}, .max_tokens = 3});
    }
    std::array<std::array<int64_t, 3>, 3> replies{};
    std::array<int, 3> lengths{};
    const test::FailingAllocation trap(spared);
    for (auto report = engine.step(); !report.empty(); report = engine.step()) {
      for (const Progress& progress : report) {
        if (progress.token) replies[progress.id][lengths[progress.id]++] = *progress.token + 1;
        if (progress.finish == Finish::kOutOfMemory) replies[progress.id].fill(-1);
      }
    }
    sprung = trap.sprung();
    return replies;
  };
  bool sprung = false;
  const auto wanted = run(INT64_MAX, sprung);
  int64_t spared = 0;
  do {
    const auto replies = run(spared++, sprung);
    int failed = 0;
    for (size_t index = 0; index < replies.size(); ++index) {
      if (replies[index][0] == -1) {
        ++failed;
      } else {
        ASSERT_EQ(replies[index], wanted[index]) << "after " << spared << " allocations";
      }
    }
    ASSERT_LE(failed, 1);
  } while (sprung);
  EXPECT_GT(spared, 10);
}

TEST_F(TinyModel, DamagedWeightsAreRefused) {
  for (int trial = 0; trial < 60; ++trial) {
    std::string damaged = weights;
    if (trial % 2 == 0) {
      damaged.resize(random() % (trial % 4 == 0 ? 1000 : weights.size()));
    } else {
      damaged[8 + random() % 1000] = '\xff';
    }
    save(damaged);
    EXPECT_TRUE(test::refuses([&] { Engine{folder}; }, {"model.safetensors"}));
  }
}

}  // namespace
}  // namespace foveal
