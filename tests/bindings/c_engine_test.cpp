#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "engine/tiny_model.hpp"
#include "foveal/engine.h"

namespace foveal {
namespace {

using Tokens = std::vector<int64_t>;

/// The first `size` bytes of a struct, as a caller of the first release has it, and then garbage.
template <class Struct>
Struct cut_to(size_t size, Struct whole) {
  whole.size = size;
  std::memset(reinterpret_cast<char*>(&whole) + size, 0xab, sizeof(whole) - size);
  return whole;
}

class TinyModelInC : public test::TinyModel {
 protected:
  void SetUp() override {
    TinyModel::SetUp();
    std::ofstream(folder / "generation_config.json") << R"({"eos_token_id": 49, "top_k": 7})";
    ASSERT_EQ(foveal_engine_create(foveal::to_utf8(folder).c_str(), nullptr, &engine), FOVEAL_OK);
  }
  void TearDown() override {
    foveal_engine_destroy(engine);
    TinyModel::TearDown();
  }

  template <class Callback>
  int32_t generate(const foveal_generation& given, Callback callback) {
    const foveal_callback call = [](const foveal_progress* progress, void* user) {
      return (*static_cast<Callback*>(user))(*progress);
    };
    int32_t finish = 0;
    EXPECT_EQ(foveal_engine_generate(engine, &given, call, &callback, &finish), FOVEAL_OK);
    return finish;
  }
  Tokens reply_to(const foveal_generation& given) {
    Tokens tokens;
    generate(given, [&](const foveal_progress& progress) {
      return tokens.emplace_back(progress.token) >= 0;
    });
    return tokens;
  }

  foveal_engine* engine = nullptr;
  const Tokens prompt{1, 2, 3};
  foveal_generation generation{
      .size = sizeof(generation), .prompt = prompt.data(), .prompt_count = 3, .max_tokens = 5};
};

TEST_F(TinyModelInC, TheCallbackCancels) {
  Tokens wanted;
  Engine other(folder);
  other.generate(other.default_generation(prompt), [&](const Progress& progress) {
    wanted.push_back(progress.token.value_or(-1));
    return wanted.size() < 3;
  });
  Tokens tokens;
  const auto take_three = [&](const foveal_progress& progress) {
    tokens.push_back(progress.token);
    return tokens.size() < 3;
  };
  EXPECT_EQ(generate(generation, take_three), FOVEAL_FINISH_CANCELLED);
  EXPECT_EQ(tokens, wanted);
  bool idle = false;
  const foveal_callback go_on = [](const foveal_progress*, void*) { return true; };
  EXPECT_EQ(foveal_engine_step(engine, go_on, nullptr, &idle), FOVEAL_OK);
  EXPECT_TRUE(idle);
}

TEST_F(TinyModelInC, StructsOfTheFirstReleaseAreReadAndWrittenNoFurtherThanTheyGo) {
  const Tokens wanted = reply_to(generation);
  foveal_engine_destroy(engine);
  const auto options = cut_to(72, foveal_engine_options{.context = 100});
  ASSERT_EQ(foveal_engine_create(foveal::to_utf8(folder).c_str(), &options, &engine), FOVEAL_OK);
  EXPECT_EQ(reply_to(cut_to(64, generation)), wanted);

  auto info = cut_to(56, foveal_model_info{});
  const foveal_sampling* garbage = info.sampling;
  ASSERT_EQ(foveal_engine_info(engine, &info), FOVEAL_OK);
  EXPECT_EQ(std::tuple(info.size, info.context, info.sampling), std::tuple(56, 100, garbage));

  int64_t id = 0;
  for (const size_t size : {56, 68}) {
    generation.size = size;
    EXPECT_EQ(foveal_engine_submit(engine, &generation, &id), FOVEAL_INVALID_ARGUMENT);
  }
}

TEST_F(TinyModelInC, GivesTheModelsDefaultsAndStopsAtItsEndToken) {
  foveal_model_info info{sizeof(info)};
  ASSERT_EQ(foveal_engine_info(engine, &info), FOVEAL_OK);
  EXPECT_EQ(std::tuple(info.sampling->top_k, info.end_tokens[0]), std::tuple(7, 49));
  const double bias = 100;
  generation.bias_tokens = info.end_tokens;
  generation.biases = &bias;
  generation.bias_count = 1;
  EXPECT_EQ(reply_to(generation), Tokens{49});
}

TEST_F(TinyModelInC, ScoresAreTheLogSoftmaxOfTheLogits) {
  const int64_t likeliest = 2;
  generation.scores = &likeliest;
  generation.score_prompt = true;
  Tokens tokens = prompt;
  std::vector<std::tuple<float, int64_t, float>> scores;
  generate(generation, [&](const foveal_progress& progress) {
    tokens.push_back(progress.token);
    for (const foveal_score* score : std::span(progress.scores, progress.score_count)) {
      EXPECT_EQ(score->likeliest_count, 2);
      scores.emplace_back(score->logprob, score->likeliest_tokens[0], score->likeliest_logprobs[0]);
    }
    return true;
  });
  ASSERT_EQ(scores.size(), tokens.size() - 1);
  std::vector<float> logits(tokens.size() * kVocabulary);
  ASSERT_EQ(foveal_engine_logits(engine, tokens.data(), tokens.size(), logits.data()), FOVEAL_OK);
  for (size_t index = 0; const auto& [logprob, best, best_logprob] : scores) {
    const auto row = std::span(logits).subspan(index * kVocabulary, kVocabulary);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    EXPECT_NEAR(logprob, row[tokens[++index]] - std::log(total), 1e-5);
    EXPECT_EQ(best, std::ranges::max_element(row) - row.begin());
    EXPECT_NEAR(best_logprob, row[best] - std::log(total), 1e-5);
  }
}

TEST_F(TinyModelInC, TakesAnyOptionByName) {
  const auto create = [&](const char* model, const char* setting) {
    const char* settings[] = {"draft=none", setting, nullptr};
    const foveal_engine_options options{.size = sizeof(options), .settings = settings};
    foveal_engine_destroy(engine);
    return foveal_engine_create(model, &options, &engine);
  };
  EXPECT_EQ(create("absent", "context=99"), FOVEAL_BAD_FILE);
  EXPECT_EQ(create(foveal::to_utf8(folder).c_str(), "context"), FOVEAL_INVALID_ARGUMENT);
  EXPECT_EQ(create(foveal::to_utf8(folder).c_str(), "colour=red"), FOVEAL_INVALID_ARGUMENT);
  EXPECT_STREQ(foveal_last_error(), "'colour' is not an option of the engine");
  ASSERT_EQ(create(foveal::to_utf8(folder).c_str(), "context=99"), FOVEAL_OK);
  foveal_model_info info{sizeof(info)};
  ASSERT_EQ(foveal_engine_info(engine, &info), FOVEAL_OK);
  EXPECT_EQ(info.context, 99);
}

}  // namespace
}  // namespace foveal
