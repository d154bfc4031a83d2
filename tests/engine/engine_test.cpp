// Runs a whole model under the sanitizers and on Arm. tests/python compares it with transformers.
#include "foveal/engine.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "backends/cpu/model_backend.hpp"
#include "engine/tiny_model.hpp"
#include "foveal/engine.h"
#include "model/model.hpp"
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

TEST_F(TinyModel, TheCallbackOfTheCInterfaceCancels) {
  foveal_engine* engine = nullptr;
  EXPECT_NE(foveal_engine_create("absent", nullptr, &engine), FOVEAL_OK);
  ASSERT_EQ(foveal_engine_create(folder.c_str(), nullptr, &engine), FOVEAL_OK);
  const int64_t prompt[] = {1, 2, 3};
  const foveal_generation generation{
      .size = sizeof(generation), .prompt = prompt, .prompt_count = 3};
  const foveal_callback take_five = [](const foveal_progress* progress, void* user) {
    auto& tokens = *static_cast<std::vector<int64_t>*>(user);
    tokens.push_back(progress->token);
    return tokens.size() < 5;
  };
  std::vector<int64_t> tokens;
  int32_t finish = 0;
  EXPECT_EQ(foveal_engine_generate(engine, &generation, take_five, &tokens, &finish), FOVEAL_OK);
  EXPECT_EQ(finish, FOVEAL_FINISH_CANCELLED);
  bool idle = false;
  EXPECT_EQ(foveal_engine_step(engine, take_five, &tokens, &idle), FOVEAL_OK);
  EXPECT_TRUE(idle);
  foveal_engine_destroy(engine);

  Engine other(folder);
  std::vector<int64_t> wanted = reply_of(other, {1, 2, 3});
  wanted.resize(5);
  EXPECT_EQ(tokens, wanted);
}

TEST_F(TinyModel, AStepAllocatesNothing) {
  const auto backend = cpu::make_model_backend();
  Model model(Checkpoint::open(folder), *backend, {}, {}, {}, false);
  model.allocate(std::vector<int64_t>{1}, kPageSize);
  const PageLists pages{{0}};
  Step step;
  step.add(std::vector<int64_t>{1, 2, 3}, 0, pages, 1);
  model.forward(step);
  const test::FailingAllocation trap(0);
  model.forward(step);
  EXPECT_FALSE(trap.sprung());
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
