// The indexer against float64, and lists that are wrong.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "foveal/plan.hpp"
#include "support/array.hpp"
#include "support/errors.hpp"
#include "support/mirror.hpp"

namespace foveal::test {
namespace {

/// Small integers, so that every score is exact in any type and any order, and ties are common.
Array integers(DType dtype, const std::array<int64_t, 4>& shape, Strides strides, int seed) {
  Array array(dtype, {shape.begin(), shape.end()}, strides);
  std::mt19937 random(seed);
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    for (int64_t feature = 0; feature < shape[3]; ++feature) {
      array.set({row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], feature},
                static_cast<double>(random() % 5) - 2);
    }
  }
  return array;
}

struct IndexerCase {
  int64_t heads, queries, keys, size, chosen;
  DType dtype;
  Strides strides;
  bool weighted;
  std::optional<int64_t> left;
};

class SparseIndexer : public testing::TestWithParam<IndexerCase> {
 protected:
  void TearDown() override { set_threads(0); }

  std::vector<double> wanted(int64_t batch, int64_t query) const {
    const int64_t position = lengths[batch] - given.queries + query;
    std::vector<std::pair<double, int64_t>> ranked;
    for (int64_t key = std::max<int64_t>(position - given.left.value_or(position), 0);
         key <= position; ++key) {
      double score = 0;
      for (int64_t head = 0; head < given.heads; ++head) {
        double dot = 0;
        for (int64_t feature = 0; feature < given.size; ++feature) {
          dot += q.get({batch, head, query, feature}) * k.get({batch, 0, key, feature});
        }
        score += std::max(dot, 0.0) * (given.weighted ? weights.get({batch, head, query, 0}) : 1);
      }
      ranked.emplace_back(-score, key);
    }
    std::ranges::sort(ranked);
    std::vector<double> keys;
    for (int64_t place = 0; place < std::min<int64_t>(given.chosen, std::ssize(ranked)); ++place) {
      keys.push_back(static_cast<double>(ranked[place].second));
    }
    std::ranges::sort(keys);
    keys.resize(given.chosen, -1);
    return keys;
  }

  const IndexerCase given = GetParam();
  const std::vector<int64_t> lengths{given.keys, given.keys / 3};
  const Array q =
      integers(given.dtype, {2, given.heads, given.queries, given.size}, given.strides, 1);
  const Array k = integers(given.dtype, {2, 1, given.keys, given.size}, given.strides, 2);
  const Array weights =
      integers(DType::kFloat32, {2, given.heads, given.queries, 1}, given.strides, 3);
};

TEST_P(SparseIndexer, ChoosesTheBestAndTheEarlierAmongEquals) {
  std::vector<std::vector<double>> lists;
  lists.reserve(2 * given.queries);
  for (int64_t row = 0; row < 2 * given.queries; ++row) lists.push_back(wanted(row % 2, row / 2));
  for (const int threads : {1, 5}) {
    set_threads(threads);
    const Array out(DType::kInt32, {2, 1, given.queries, given.chosen}, given.strides);
    Mirror mirror;
    IndexerTensors tensors{.q = mirror(*q), .k = mirror(*k), .out = mirror(*out)};
    if (given.weighted) --tensors.weights.emplace(mirror(*weights)).rank;
    select_keys(tensors, {.causal = true, .window = {given.left}}, Tensor::of(lengths));
    mirror.fetch();
    for (int64_t row = 0; row < 2 * given.queries; ++row) {
      std::vector<double> got(given.chosen);
      for (int64_t place = 0; double& key : got) key = out.get({row % 2, 0, row / 2, place++});
      ASSERT_EQ(got, lists[row]) << "request " << row % 2 << ", query " << row / 2;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    Sparse, SparseIndexer,
    testing::Values(IndexerCase{1, 40, 90, 3, 1, DType::kFloat32, Strides::kScattered, false},
                    IndexerCase{3, 1, 9000, 8, 70, DType::kFloat16, Strides::kRowMajor, true},
                    IndexerCase{2, 3, 7000, 4, 300, DType::kFloat8E4M3, Strides::kSliced, true},
                    IndexerCase{67, 11, 60, 20, 16, DType::kBfloat16, Strides::kPermuted, true},
                    IndexerCase{4, 5, 500, 136, 33, DType::kBfloat16, Strides::kRowMajor, false,
                                200},
                    IndexerCase{4, 2, 0, 8, 5, DType::kFloat32, Strides::kRowMajor, false}));

class SparseLists : public testing::Test {
 protected:
  void attend(int64_t index, DType dtype) {
    const Array lists = Array::indices(dtype, std::array<int64_t, 3>{0, index, -1});
    Mirror mirror;
    attention({.q = mirror(*q),
               .k = mirror(*k),
               .v = mirror(*k),
               .out = mirror(*out),
               .key_indices = mirror(*lists)},
              {}, Tensor::of(lengths));
    mirror.fetch();
  }

  const std::vector<int64_t> lengths{6, 4};
  const Array q = integers(DType::kFloat32, {2, 2, 1, 8}, Strides::kRowMajor, 1);
  const Array k = integers(DType::kFloat32, {2, 1, 6, 8}, Strides::kRowMajor, 2);
  const Array out{DType::kFloat32, {2, 2, 1, 8}};
};

TEST_F(SparseLists, RefuseAnIndexOutOfRangeBeforeAnyWrite) {
  for (const int64_t index : {-2, 4, 6, INT32_MAX, INT32_MIN}) {
    EXPECT_TRUE(refuses([&] { attend(index, DType::kInt32); },
                        {"key_indices holds " + std::to_string(index)}));
  }
  EXPECT_TRUE(refuses([&] { attend((int64_t{1} << 32) + 1, DType::kInt64); }, {"4294967297"}));
  EXPECT_TRUE(std::isnan(out.get({0, 0, 0, 0})));
  attend(3, DType::kInt64);
  EXPECT_FALSE(std::isnan(out.get({0, 0, 0, 0})));
}

}  // namespace
}  // namespace foveal::test
