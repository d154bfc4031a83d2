// Seeded random mixes of every option, against float64.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>

#include "attention/scenario.hpp"

namespace foveal::test {
namespace {

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(engine_() % (most - least + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937 engine_;
};

void roll_shapes(Scenario& scenario, Dice& dice) {
  const auto size = [&] {
    return dice.one_in(3) ? dice.between(1, 100) : dice.pick({32, 64, 64, 72, 80, 128, 192, 576});
  };
  Heads& heads = scenario.heads;
  heads.kv_heads = dice.between(1, 3);
  heads.query_heads = heads.kv_heads * dice.pick({1, 1, 2, 3, 4, 5, 7, 12});
  heads.head_size = size();
  heads.rope_size = dice.one_in(4) ? 2 * dice.between(1, 32) : 0;
  scenario.latent = heads.rope_size > 0 && heads.head_size >= 8 && dice.one_in(2);
  // One number alone can cancel to nothing, and then has no relative error to speak of.
  heads.value_size = scenario.latent ? heads.head_size : std::max<int64_t>(8, size());

  scenario.front = dice.pick({Front::kDense, Front::kRagged, Front::kPaged, Front::kPaged});
  scenario.strides = dice.pick({Strides::kRowMajor, Strides::kRowMajor, Strides::kPermuted,
                                Strides::kPermuted, Strides::kSliced, Strides::kScattered});
  scenario.layout = dice.pick({KvLayout::kNHD, KvLayout::kHND});
  scenario.index_type = dice.pick({DType::kInt32, DType::kInt64});
  scenario.page_size = dice.pick({1, 3, 16, 16, 100, 256});
  scenario.spare_keys = dice.between(0, 40);
  scenario.schedule.chunk_size = dice.pick({0, 0, 50, 128});
  while (scenario.front != Front::kDense && dice.one_in(4)) {
    scenario.prefix_lengths.push_back(dice.between(0, 150));
  }

  const int64_t shared =
      std::reduce(scenario.prefix_lengths.begin(), scenario.prefix_lengths.end());
  const int64_t width = heads.query_heads * (heads.head_size + heads.value_size);
  int64_t queries = 0;
  for (int64_t index = 0, count = dice.between(1, 3); index < count; ++index) {
    if (index == 0 || scenario.front != Front::kDense) {
      queries = dice.one_in(2) ? dice.between(0, 3) : dice.between(1, 4 + 8000 / width);
    }
    const int64_t keys = dice.between(0, dice.pick({20, 200, 700}) * 1000 / (1000 + width / 2));
    scenario.sequences.push_back({queries, shared + keys, dice.between(0, 1000)});
  }
}

void roll_types(Scenario& scenario, Dice& dice) {
  using enum DType;
  scenario.use(dice.pick({kFloat32, kFloat16, kBfloat16, kBfloat16}));
  if (dice.one_in(4)) {
    scenario.k_type = scenario.v_type = dice.pick({kFloat8E4M3, kFloat8E5M2});
    scenario.k_scale = 0.7;
    scenario.v_scale = 1.3;
  } else if (dice.one_in(3)) {
    for (DType* dtype : {&scenario.q_type, &scenario.k_type, &scenario.v_type}) {
      *dtype = dice.pick({kFloat32, kFloat16, kBfloat16, kFloat8E4M3, kFloat8E5M2});
    }
  }
}

void roll_options(Scenario& scenario, Dice& dice) {
  AttentionOptions& options = scenario.options;
  options.causal = dice.one_in(2);
  if (dice.one_in(4)) options.scale = dice.pick({0.0, -0.1, 0.02, 0.2});
  if (dice.one_in(3)) options.window.left = dice.between(0, 200);
  if (dice.one_in(4)) options.window.right = dice.between(0, 50);
  if (dice.one_in(4)) options.softcap = dice.pick({1.0, 8.0, 50.0});
  if (scenario.heads.head_size % 2 == 0 && dice.one_in(4)) {
    options.rotary = {dice.pick({1e4, 5e5}), dice.pick({1.0, 4.0}), dice.one_in(2)};
  }
  for (Sequence& sequence : scenario.sequences) {
    if (dice.one_in(5)) sequence.offset = dice.between(-5, sequence.keys + 5);
    sequence.rotary_query_offset = dice.pick({0, 7, 3'000'000});
    sequence.rotary_key_offset = dice.pick({0, 1'000'000});
  }
  for (auto [values, unit] : {std::pair{&scenario.slopes, 1024.0}, {&scenario.sinks, 8.0}}) {
    if (!dice.one_in(4)) continue;
    values->resize(scenario.heads.query_heads);
    for (double& value : *values) value = static_cast<double>(dice.between(0, 20)) / unit;
  }
  if (!dice.one_in(3)) return;
  scenario.mask_type =
      dice.pick({DType::kBool, DType::kFloat32, DType::kFloat16, DType::kBfloat16});
  scenario.mask_has_heads = dice.one_in(2);
  scenario.keep_mask_tiles = dice.one_in(2);
  scenario.mask = [additive = scenario.mask_type != DType::kBool, salt = dice.between(0, 2)](
                      int64_t head, int64_t query, int64_t key) -> double {
    const int64_t region = (head + query / 40 + key / 150 + salt) % 3;
    const int64_t speck = (head * 7 + query * 13 + key * key) % 5;
    if (region == 0 || (region == 1 && speck == 0)) return -INFINITY;
    return region == 1 && additive ? static_cast<double>(speck - 2) / 2 : 0;
  };
}

Scenario roll(int seed) {
  Dice dice(seed);
  Scenario scenario;
  roll_shapes(scenario, dice);
  roll_options(scenario, dice);
  roll_types(scenario, dice);
  return scenario;
}

Scenario with_lists(Scenario scenario, int seed) {
  Dice dice(~seed);
  scenario.listed = dice.between(0, dice.pick({10, 150, 700}));
  scenario.lists_have_heads = dice.one_in(2);
  if (dice.one_in(4)) {  // rows enough for each reader, within one query
    scenario.heads.query_heads = scenario.heads.kv_heads * dice.pick({17, 40, 70});
    for (auto* values : {&scenario.slopes, &scenario.sinks}) {
      if (!values->empty()) values->resize(scenario.heads.query_heads, 1.0 / 64);
    }
    for (Sequence& sequence : scenario.sequences)
      sequence.queries = std::min<int64_t>(sequence.queries, 3);
  }
  return scenario;
}

class Conformance : public testing::TestWithParam<int> {
  void TearDown() override { set_threads(0); }
};

TEST_P(Conformance, MeetsTheContract) { EXPECT_TRUE(meets_contract(roll(GetParam()))); }

TEST_P(Conformance, MeetsTheContractWithKeyIndices) {
  const int seed = GetParam();
  EXPECT_TRUE(meets_contract(with_lists(roll(seed), seed)));
}

constexpr int kSeeds = 400;

int seeds() {
  const char* count = std::getenv("FOVEAL_TEST_SEEDS");
  return count == nullptr ? kSeeds : std::stoi(count);
}

INSTANTIATE_TEST_SUITE_P(Seeds, Conformance, testing::Range(0, seeds()));

class SameBits : public Conformance {};

TEST_P(SameBits, WhateverTheThreadsAndCompanions) {
  Scenario scenario = roll(GetParam());
  if (GetParam() >= 1080) scenario = with_lists(scenario, GetParam());
  set_threads(1);
  const std::vector<Outputs> serial = run(scenario);
  for (const int count : {3, 16}) {
    set_threads(count);
    scenario.schedule.split_kv = count == 16 || GetParam() % 2 == 0;
    EXPECT_TRUE(run(scenario) == serial) << count << " threads";
  }
  if (!scenario.prefix_lengths.empty()) return;  // those who share a prefix are one request there
  scenario.sequences = {scenario.sequences.back()};
  EXPECT_TRUE(run(scenario)[0] == serial.back());
}

INSTANTIATE_TEST_SUITE_P(Seeds, SameBits,
                         testing::Range(1000, 1120, std::max(1, kSeeds / seeds())));

}  // namespace
}  // namespace foveal::test
