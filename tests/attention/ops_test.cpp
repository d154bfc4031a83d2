#include "foveal/ops.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "foveal/plan.hpp"
#include "support/array.hpp"
#include "support/mirror.hpp"

namespace foveal::test {
namespace {

using enum DType;

TEST(Softcap, MatchesFloat64) {
  for (const auto& [dtype, bound] :
       {std::pair{kFloat32, 4e-7}, {kFloat16, 4.9e-4}, {kBfloat16, 4e-3}}) {
    Array x(dtype, {3, 701}, Strides::kSliced);
    Array out(dtype, {3, 701}, Strides::kScattered);
    for (int64_t index = 0; index < int64_t{3} * 701; ++index) {
      x.set({index / 701, index % 701}, std::sinh(static_cast<double>(index - 1000) / 100));
    }
    Mirror mirror;
    softcap(mirror(*x), 30, mirror(*out));
    mirror.fetch();
    for (int64_t index = 0; index < int64_t{3} * 701; ++index) {
      const double wanted = 30 * std::tanh(x.get({index / 701, index % 701}) / 30);
      ASSERT_NEAR(out.get({index / 701, index % 701}), wanted, bound * std::abs(wanted));
    }
  }
}

TEST(Softcap, InfinitySaturatesAndNanStays) {
  const Array x = Array::of(kFloat32, std::vector<double>{INFINITY, -INFINITY, NAN});
  softcap(*x, 5, *x);
  EXPECT_EQ(x.get({0}), 5);
  EXPECT_EQ(x.get({1}), -5);
  EXPECT_TRUE(std::isnan(x.get({2})));
}

TEST(MergeStates, WeighsByLogSumExpAndIgnoresEmptyStates) {
  // Rows: both hold keys, only the first, and neither.
  std::vector<float> a{1, 5, 0};
  std::vector<float> a_lse{1000, -3, -INFINITY};
  const std::vector<float> b{2, NAN, 0};
  const std::vector<float> b_lse{1001, -INFINITY, -INFINITY};
  Mirror mirror;
  const auto state = [&](const std::vector<float>& out, const std::vector<float>& lse) {
    return AttentionState{mirror({out.data(), kFloat32, {3, 1}}),
                          mirror({lse.data(), kFloat32, {3}})};
  };
  const std::array states{state(a, a_lse), state(b, b_lse)};
  merge_states(states, states[0]);
  mirror.fetch();
  EXPECT_NEAR(a[0], (1 + 2 * std::exp(1)) / (1 + std::exp(1)), 1e-6);
  EXPECT_NEAR(a_lse[0], 1000 + std::log1p(std::exp(1)), 1e-4);
  EXPECT_EQ(std::pair(a[1], a_lse[1]), std::pair(5.0F, -3.0F));
  EXPECT_EQ(std::pair(a[2], a_lse[2]), std::pair(0.0F, -INFINITY));
}

TEST(ClassifyMask, FindsRemovedMixedAndZeroTiles) {
  for (const DType dtype : {kBool, kFloat32, kFloat16, kBfloat16}) {
    Array mask(dtype, {17, 200});
    for (int64_t index = 0; index < int64_t{17} * 200; ++index) {
      const bool kept = index % 200 >= 127;
      const double bias = kept ? 0 : -INFINITY;
      mask.set({index / 200, index % 200}, dtype == kBool ? static_cast<double>(kept) : bias);
    }
    const Array tiles(kUint8, {2, 4});
    Mirror mirror;
    classify_mask(mirror(*mask), mirror(*tiles));
    mirror.fetch();
    for (int64_t index = 0; index < 8; ++index) {
      EXPECT_EQ(tiles.get({index / 4, index % 4}), std::min<int64_t>(index % 4, 2));
    }
  }
}

TEST(Append, RoundsToTheCacheAndTouchesOnlyItsSlots) {
  for (const DType dtype : {kFloat32, kFloat16, kBfloat16, kFloat8E4M3, kFloat8E5M2}) {
    Array tokens(kFloat32, {3, 2, 333});
    for (int64_t index = 0; index < int64_t{6} * 333; ++index) {
      tokens.set({index / 666, index / 333 % 2, index % 333},
                 std::sinh(static_cast<double>(index - 999) / 100) / 64);
    }
    const Array keys(dtype, {3, 2, 4, 333});
    const Array values(dtype, {3, 2, 4, 333}, Strides::kScattered);
    const std::vector<int64_t> indptr{0, 2, 3};
    const std::vector<int64_t> pages{2, 0, 1};
    const std::vector<int64_t> last_lengths{1, 3};
    Mirror mirror;
    append_kv({mirror(*tokens), mirror(*tokens), mirror(*keys), mirror(*values), 1, 2},
              Tensor::of(indptr),
              {Tensor::of(indptr), Tensor::of(pages), Tensor::of(last_lengths), 4}, KvLayout::kHND);
    mirror.fetch();

    const std::array<int64_t, 3> slots{11, 0, 6};
    for (int64_t slot = 0; slot < 12; ++slot) {
      const int64_t token = std::ranges::find(slots, slot) - slots.begin();
      for (int64_t feature = 0; feature < 333; ++feature) {
        const double key = keys.get({slot / 4, 1, slot % 4, feature});
        if (token == 3) {
          ASSERT_TRUE(std::isnan(key));
          continue;
        }
        const double given = tokens.get({token, 1, feature});
        ASSERT_EQ(key, rounded(given, dtype));
        ASSERT_EQ(values.get({slot / 4, 1, slot % 4, feature}), rounded(given / 2, dtype));
      }
    }
  }
}

TEST(DeviceCopy, SixAxesToAndFro) {
  std::vector<uint16_t> values(3 * 4 * 5 * 6 * 7 * 9);
  std::iota(values.begin(), values.end(), 0);
  std::vector<uint16_t> back(values.size());
  const auto reversed = [](Tensor tensor) {
    std::reverse(tensor.shape.begin(), tensor.shape.begin() + 6);
    std::reverse(tensor.strides.begin(), tensor.strides.begin() + 6);
    return tensor;
  };
  const DeviceArray first(device_under_test(), kFloat16, {9, 7, 6, 5, 4, 3});
  const DeviceArray second(device_under_test(), kFloat16, {3, 4, 5, 6, 7, 9});
  copy({values.data(), kFloat16, {3, 4, 5, 6, 7, 9}}, reversed(first.tensor()));
  copy(reversed(first.tensor()), second.tensor());
  copy(reversed(second.tensor()), reversed({back.data(), kFloat16, {3, 4, 5, 6, 7, 9}}));
  EXPECT_EQ(back, values);
}

}  // namespace
}  // namespace foveal::test
