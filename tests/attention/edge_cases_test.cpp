// Inputs that have broken other attention libraries.
#include <algorithm>
#include <cmath>

#include "attention/scenario.hpp"
#include "core/os/mapping.hpp"
#include "foveal/ops.hpp"
#include "support/mirror.hpp"

namespace foveal::test {
namespace {

class EdgeCase : public testing::TestWithParam<std::tuple<DType, Front>> {
 protected:
  EdgeCase() {
    scenario.use(std::get<DType>(GetParam()));
    scenario.front = std::get<Front>(GetParam());
  }
  void TearDown() override { set_threads(0); }

  Scenario scenario;
};

TEST_P(EdgeCase, MaskedRowsAreEmpty) {
  scenario.sequences = {{8, 8}};
  scenario.mask = [](int64_t, int64_t query, int64_t key) {
    return query < 4 && key < 4 ? 0 : -INFINITY;
  };
  EXPECT_TRUE(meets_contract(scenario));
  const Outputs result = run(scenario)[0];
  for (int64_t query = 4; query < 8; ++query) {
    EXPECT_EQ(result.lse.at(0, query)[0], -INFINITY);
    for (const double value : result.out.at(0, query)) EXPECT_EQ(value, 0);
  }
}

TEST_P(EdgeCase, MaskLeavesOnlyTheLastKeys) {
  scenario.sequences = {{5, 640}};
  scenario.mask_type = scenario.q_type;
  scenario.mask = [](int64_t, int64_t, int64_t key) { return key >= 630 ? 0 : -INFINITY; };
  EXPECT_TRUE(meets_contract(scenario));
}

TEST_P(EdgeCase, OnlyTheLowestNumberOfAMaskRemovesKeys) {
  scenario.sequences = {{2, 70}};
  scenario.mask_type = DType::kFloat16;
  scenario.mask = [](int64_t, int64_t query, int64_t) { return query == 0 ? -65504 : -65472; };
  const Outputs result = run(scenario)[0];
  EXPECT_EQ(result.lse.at(0, 0)[0], -INFINITY);
  EXPECT_NEAR(result.lse.at(0, 1)[0], -65472, 30);
}

TEST_P(EdgeCase, MoreCausalQueriesThanKeys) {
  scenario.sequences = {{34, 1}};
  scenario.options.causal = true;
  EXPECT_TRUE(meets_contract(scenario));
  EXPECT_TRUE(std::ranges::equal(run(scenario)[0].out.at(0, 33),
                                 scenario.inputs(scenario.sequences[0]).v.at(0, 0)));
}

TEST_P(EdgeCase, UnusedSlotsHoldNan) {
  for (const int64_t queries : {1, 9}) {
    scenario.sequences = {{queries, 32}, {queries, 64}, {queries, 96}, {queries, 48}};
    scenario.spare_keys = 32;
    scenario.page_size = 128;
    EXPECT_TRUE(meets_contract(scenario));
    const std::vector<Outputs> padded = run(scenario);
    scenario.sequences = {{queries, 48}};
    scenario.spare_keys = 0;
    scenario.page_size = 48;
    EXPECT_TRUE(run(scenario)[0] == padded[3]);
  }
}

TEST_P(EdgeCase, LatentPagesOfFour) {
  scenario.heads = {16, 1, 512, 512, 64};
  scenario.latent = true;
  scenario.page_size = 4;
  scenario.sequences = {{1, 13}};
  EXPECT_TRUE(meets_contract(scenario));
}

TEST_P(EdgeCase, RequestsWithNoQueriesOrKeys) {
  const int64_t none = scenario.front == Front::kDense ? 2 : 0;
  for (const std::vector<Sequence>& sequences : {std::vector<Sequence>{{none, 5}, {2, 0}, {2, 40}},
                                                 {{0, 5}, {0, 9}},
                                                 {{3, 0}, {3, 0}},
                                                 {{0, 0}}}) {
    scenario.sequences = sequences;
    EXPECT_TRUE(meets_contract(scenario));
  }
}

TEST_P(EdgeCase, KeyPositionsPastSixteenBits) {
  scenario.heads = {1, 1, 8, 8};
  scenario.sequences = {{2, 66'000}};
  scenario.options.causal = true;
  EXPECT_TRUE(meets_contract(scenario));
  scenario.options.window.left = 700;
  scenario.options.rotary.emplace();
  scenario.slopes = {1.0 / 64};
  EXPECT_TRUE(meets_contract(scenario));
}

TEST_P(EdgeCase, UnusualHeads) {
  for (const Heads heads : {Heads{28, 4, 72, 72},
                            {40, 8, 80, 80},
                            {24, 2, 120, 120},
                            {20, 1, 192, 128},
                            {2, 1, 512, 512},
                            {2, 2, 1024, 1024}}) {
    scenario.heads = heads;
    for (const int64_t queries : {1, 5}) {
      scenario.sequences = {{queries, 70}};
      EXPECT_TRUE(meets_contract(scenario)) << heads.query_heads << " heads of " << heads.head_size;
    }
  }
}

TEST_P(EdgeCase, OneFeature) {
  scenario.heads = {2, 1, 1, 1};
  scenario.sequences = {{40, 70}};
  EXPECT_TRUE(meets_contract(scenario));
}

TEST_P(EdgeCase, ViewsGiveTheBitsOfACopy) {
  for (const int64_t queries : {1, 20}) {
    scenario.sequences = {{queries, 150}};
    scenario.strides = Strides::kRowMajor;
    const std::vector<Outputs> plain = run(scenario);
    for (const Strides strides : {Strides::kPermuted, Strides::kSliced, Strides::kScattered}) {
      scenario.strides = strides;
      EXPECT_TRUE(run(scenario) == plain);
    }
  }
}

TEST_P(EdgeCase, HugeScoresSaturateTheCap) {
  scenario.sequences = {{3, 100}};
  scenario.options.softcap = 50;
  scenario.options.scale = 10'000.0 / 64;
  scenario.edit = [](Inputs& inputs) {
    std::ranges::fill(inputs.q.values, 1);
    for (size_t index = 0; index < inputs.k.values.size(); ++index) {
      inputs.k.values[index] = index / 64 % 2 == 0 ? 1 : -1;
    }
  };
  EXPECT_TRUE(meets_contract(scenario));
  EXPECT_NEAR(run(scenario)[0].lse.at(0, 0)[0], 50 + std::log(50), 1e-4);
}

TEST_P(EdgeCase, ScoresAtTheEdgeOfTheContract) {
  scenario.heads = {4, 1, 128, 128};
  scenario.options.scale = 0.45;  // a standard deviation of 7, and extremes near 30
  for (const int64_t queries : {1, 30}) {
    scenario.sequences = {{queries, 1500}};
    EXPECT_TRUE(meets_contract(scenario));
  }
}

TEST_P(EdgeCase, NoFiniteScoreRemovesAKey) {
  scenario.sequences = {{2, 1}};
  scenario.edit = [](Inputs& inputs) {
    std::ranges::fill(inputs.q.values, 1024);
    std::ranges::fill(inputs.k.values, -1024);
  };
  EXPECT_TRUE(meets_contract(scenario));
}

TEST_P(EdgeCase, NanInAQueryOrVisibleKeyStays) {
  if (device_under_test() == Device::kWebGpu) GTEST_SKIP() << "WGSL promises no NaN";
  for (const int64_t queries : {2, 12}) {
    scenario.sequences = {{queries, 200}};
    scenario.edit = [](Inputs& inputs) {
      inputs.q.at(0, 0)[5] = NAN;
      inputs.k.at(1, 77)[3] = NAN;
    };
    const Outputs result = run(scenario)[0];
    EXPECT_TRUE(std::isnan(result.out.at(0, 0)[0]));
    EXPECT_FALSE(std::isnan(result.out.at(0, 1)[0]));
    EXPECT_TRUE(std::isnan(result.out.at(3, 1)[0]));
    EXPECT_TRUE(std::isnan(result.lse.at(3, 1)[0]));
  }
}

TEST_P(EdgeCase, WindowGivesTheSameBitsForEverySplit) {
  scenario.heads = {1, 1, 16, 16};
  scenario.sequences = {{300, 4096}};
  scenario.options.window = {2500, 100};
  scenario.schedule.chunk_size = 256;
  set_threads(1);
  EXPECT_TRUE(meets_contract(scenario));
  const std::vector<Outputs> whole = run(scenario);
  for (const int count : {2, 7, 32}) {
    set_threads(count);
    EXPECT_TRUE(run(scenario) == whole);
  }
}

TEST_P(EdgeCase, SinkCountsOnceWhenTheFirstSplitIsEmpty) {
  scenario.sequences = {{1, 3000}};
  scenario.options.window.left = 2000;
  scenario.sinks = {9, 7, 0, -3};
  set_threads(8);
  EXPECT_TRUE(meets_contract(scenario));
}

std::string name_of_case(const testing::TestParamInfo<EdgeCase::ParamType>& each) {
  const auto [dtype, front] = each.param;
  return testing::PrintToString(dtype) + (front == Front::kDense ? "_dense" : "_paged");
}

INSTANTIATE_TEST_SUITE_P(All, EdgeCase,
                         testing::Combine(testing::Values(DType::kFloat32, DType::kFloat16,
                                                          DType::kBfloat16),
                                          testing::Values(Front::kDense, Front::kPaged)),
                         name_of_case);

TEST(LargeOffsets, PagePastThirtyTwoBits) {
  constexpr int64_t kPage = (int64_t{1} << 32) / (int64_t{16} * 64) + 5;
  const os::Mapping memory = os::Mapping::zeros((kPage + 1) * 16 * 64);
  const Tensor cache(memory.data(), DType::kFloat8E5M2, {kPage + 1, 16, 1, 64});
  const std::vector<float> token(64, 1.5F);
  const Tensor q(token.data(), DType::kFloat32, {1, 1, 64});
  const std::vector<int32_t> one{0, 1};
  const std::vector<int32_t> page{kPage};
  const PageTable table{Tensor::of(one), Tensor::of(page), Tensor::of(std::span(one).last(1)), 16};
  memory.data()[kPage * 16 * 64] = std::byte{0x3e};  // 1.5
  Array out(DType::kFloat32, {1, 1, 64});
  AttentionPlan({Tensor::of(one), table}, {1, 1, 64}).run({q, cache, cache, *out});
  EXPECT_EQ(out.get({0, 0, 0}), 1.5);
}

TEST(LargeOffsets, MaskRowPastThirtyOneBits) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 8;
  const os::Mapping memory = os::Mapping::zeros(kStride + 2);
  Tensor mask(memory.data(), DType::kBool, {2, 2});
  mask.strides[0] = kStride;
  memory.data()[0] = memory.data()[kStride + 1] = std::byte{1};
  const std::vector<float> values{3, 4};
  const Tensor x(values.data(), DType::kFloat32, {1, 1, 2, 1});
  Array out(DType::kFloat32, {1, 1, 2, 1});
  attention({.q = x, .k = x, .v = x, .out = *out, .mask = mask});
  EXPECT_EQ(out.get({0, 0, 0, 0}), 3);
  EXPECT_EQ(out.get({0, 0, 1, 0}), 4);
}

TEST(Broadcast, EveryAxisOfKeysAndValues) {
  const float half = 0.5F;
  Tensor x(&half, DType::kFloat32, {2, 2, 30, 40});
  x.strides = {};
  Array out(DType::kFloat32, {2, 2, 30, 40});
  Array lse(DType::kFloat32, {2, 2, 30});
  Mirror mirror;
  attention({mirror(x), mirror(x), mirror(x), mirror(*out), mirror(*lse)}, {.scale = 0.1});
  mirror.fetch();
  EXPECT_NEAR(out.get({1, 1, 29, 39}), 0.5, 1e-6);
  EXPECT_NEAR(lse.get({1, 1, 29}), 1 + std::log(30), 1e-5);
}

}  // namespace
}  // namespace foveal::test
