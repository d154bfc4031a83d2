// Attention over the engine's packed cache, against float64.
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "backends/cpu/model_backend.hpp"
#include "model/geometry.hpp"

namespace foveal {
namespace {

constexpr int64_t kTokens = 150;

class PackedCache : public testing::TestWithParam<std::tuple<DType, CacheShape, int64_t>> {
 protected:
  /// Queries, keys or values: [tokens, heads, size].
  Array noise(int64_t count, int64_t size) {
    Array array = backend->allocate(DType::kFloat32, {kTokens, count, size});
    for (float& value : backend->read(array)) value = static_cast<float>(random() % 33) / 8 - 2;
    return array;
  }

  /// In steps that end at `ends`, over shuffled pages that begin as NaN.
  std::vector<float> attend(std::initializer_list<int64_t> ends) {
    Geometry geometry({.shape = shape, .rotary = {{0}}, .scale = scale, .window = window});
    geometry.add_layer();
    std::vector<Footprint::Pool> pools;
    geometry.configure(*backend, {dtype}, pools);
    geometry.allocate(*backend, std::vector<int64_t>{3}, kTokens);
    const Cache& cache = geometry.cache(0);
    std::memset(cache.pages.data, 0xff, count_elements(cache.pages));

    const Array out = noise(heads.query_heads, heads.value_size);
    const PageLists pages{{2, 0, 1}};
    for (int64_t begin = 0; const int64_t end : ends) {
      const Range tokens{std::exchange(begin, end), end};
      Step step;
      step.add(std::vector<int64_t>(tokens.size()), tokens.begin, pages, 0);
      geometry.prepare({*backend, step, queries, 1, nullptr});
      const auto parts = [&](const Tensor& x) {
        const Tensor own = slice(x, 0, tokens);
        return HeadParts{
            {{slice(own, 2, {0, heads.head_size})}, {slice(own, 2, {heads.head_size, key_size})}}};
      };
      backend->store(parts(keys), slice(values, 0, tokens), geometry.slots(), cache);
      backend->attend(geometry.plan(), parts(queries), cache, {}, slice(out, 0, tokens));
    }
    const std::span<float> result = backend->read(out);
    return {result.begin(), result.end()};
  }

  std::vector<double> reference(int64_t token, int64_t head) const {
    const int64_t kv_head = head / (heads.query_heads / heads.kv_heads);
    const float* query = floats_of(queries, token, head);
    std::vector<double> out(heads.value_size);
    double total = 0;
    for (int64_t key = std::max<int64_t>(token - window + 1, 0); key <= token; ++key) {
      const double score =
          std::inner_product(query, query + key_size, floats_of(keys, key, kv_head), 0.0);
      const double weight = std::exp(score * scale);
      total += weight;
      const float* value = floats_of(shape.latent ? keys : values, key, kv_head);
      for (double& sum : out) sum += weight * *value++;
    }
    for (double& sum : out) sum /= total;
    return out;
  }

  const DType dtype = std::get<0>(GetParam());
  const CacheShape shape = std::get<1>(GetParam());
  const int64_t window = std::get<2>(GetParam());
  const Heads heads = shape.heads;
  const int64_t key_size = heads.head_size + heads.rope_size;
  const double scale = 1 / std::sqrt(static_cast<double>(key_size));
  std::unique_ptr<ModelBackend> backend = cpu::make_model_backend();
  std::mt19937 random{1};
  const Array queries = noise(heads.query_heads, key_size);
  const Array keys = noise(heads.kv_heads, key_size);
  const Array values = noise(heads.kv_heads, heads.value_size);
};

TEST_P(PackedCache, IsRightAndHasTheSameBitsInAnySteps) {
  const std::vector<float> whole = attend({kTokens});
  double errors = 0;
  double squares = 0;
  const float* got = whole.data();
  for (int64_t row = 0; row < kTokens * heads.query_heads; ++row) {
    for (const double wanted : reference(row / heads.query_heads, row % heads.query_heads)) {
      errors += std::pow(*got++ - wanted, 2);
      squares += wanted * wanted;
    }
  }
  EXPECT_LT(std::sqrt(errors / squares), dtype == DType::kInt8       ? 2e-2
                                         : dtype == DType::kBfloat16 ? 5e-3
                                                                     : 1e-5);
  EXPECT_EQ(attend({1, 2, 3, 8, 63, 64, 65, 131, 132, kTokens}), whole);
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, PackedCache,
    testing::Combine(testing::Values(DType::kFloat32, DType::kFloat16, DType::kBfloat16,
                                     DType::kInt8),
                     testing::Values(CacheShape{{4, 2, 64, 64}}, CacheShape{{3, 1, 6, 6}},
                                     CacheShape{{2, 2, 22, 80, 10}},
                                     CacheShape{.heads = {3, 1, 72, 72, 8}, .latent = true}),
                     testing::Values(kMaxPosition, 37)));

}  // namespace
}  // namespace foveal
