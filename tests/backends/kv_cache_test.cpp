// Attention over the engine's packed KV cache, against float64.
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <utility>

#include "backends/backends.hpp"
#include "core/scope_exit.hpp"
#include "foveal/runtime.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

constexpr int64_t kTokens = 150;
constexpr int64_t kLong = 1100;  // three chunks of keys

class PackedKvCache : public testing::TestWithParam<std::tuple<DType, KvCacheShape, int64_t>> {
 protected:
  /// Its pages are shuffled, and begin as NaN.
  void SetUp() override {
    pages[0].pages.resize(memory.pages[0]);
    std::iota(pages[0].pages.begin(), pages[0].pages.end(), 0);
    std::ranges::shuffle(pages[0].pages, random);
    backend->commit(cache.pages, count_elements(cache.pages));
    std::memset(cache.pages.data, 0xff, count_elements(cache.pages));
  }

  /// Queries, keys or values: [tokens, heads, size].
  Array noise(int64_t count, int64_t size) {
    Array array = backend->allocate(DType::kFloat32, {kLong, count, size});
    for (float& value : backend->read(array)) value = static_cast<float>(random() % 33) / 8 - 2;
    return array;
  }

  Batch chain(Range tokens) const {
    Batch batch;
    batch.add(std::vector<int64_t>(tokens.size()), tokens.begin, pages, 0);
    return batch;
  }

  /// Stores the batch's keys and values, and then gives its outputs if they are wanted.
  std::vector<float> run(const Batch& batch, bool attends = true) {
    const Range tokens = batch.sequences[0].indices();
    ActivationArena arena;
    const Forward forward{placement, arena, nullptr, false, &batch};
    groups.prepare(forward);
    const auto parts = [&](const Tensor& x) {
      const Tensor own = slice(x, 0, tokens);
      return HeadParts{
          {{slice(own, 2, {0, heads.head_size})}, {slice(own, 2, {heads.head_size, key_size})}}};
    };
    group.store(forward, parts(keys), slice(values, 0, tokens), cache);
    std::vector<float> out(tokens.size() * heads.query_heads * heads.value_size);
    const Tensor view(out.data(), DType::kFloat32,
                      {tokens.size(), heads.query_heads, heads.value_size});
    if (attends) forward.attend(group.plan, parts(queries), cache, {}, view);
    return out;
  }

  /// seen(token) gives the keys that a token attends to.
  template <class Seen>
  void expect_right(std::span<const float> got, Range tokens, const Seen& seen) const {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      double errors = 0;
      double squares = 0;
      for (int64_t head = 0; head < heads.query_heads; ++head) {
        for (const double wanted : reference(token, head, seen(token))) {
          errors += std::pow(got.front() - wanted, 2);
          squares += wanted * wanted;
          got = got.subspan(1);
        }
      }
      ASSERT_LT(std::sqrt(errors / squares), 3 * bound()) << "token " << token;
      all_errors += errors;
      all_squares += squares;
    }
    EXPECT_LT(std::sqrt(all_errors / all_squares), bound());
  }

  double bound() const {
    // The best even levels leave 0.107 of a Gaussian value at 4 bits, and 0.059 of a key at 5.
    if (dtype == DType::kInt4) return 0.135;
    return dtype == DType::kInt8 ? 2e-2 : dtype == DType::kBfloat16 ? 5e-3 : 1e-5;
  }

  /// Those of the window that ends at `token`, and up to `end`.
  std::vector<int64_t> keys_of(int64_t token, int64_t end) const {
    const int64_t first = std::max<int64_t>(token - window + 1, 0);
    std::vector<int64_t> seen(end - first);
    std::iota(seen.begin(), seen.end(), first);
    return seen;
  }

  std::vector<double> reference(int64_t token, int64_t head, std::span<const int64_t> seen) const {
    const int64_t kv_head = head / (heads.query_heads / heads.kv_heads);
    const float* query = floats_of(queries, token, head);
    std::vector<double> out(heads.value_size);
    double total = 0;
    for (const int64_t key : seen) {
      const double score =
          std::inner_product(query, query + key_size, floats_of(keys, key, kv_head), 0.0);
      const double weight = std::exp(score * scale);
      total += weight;
      const float* value = floats_of(latent ? keys : values, key, kv_head);
      for (double& sum : out) sum += weight * *value++;
    }
    for (double& sum : out) sum /= total;
    return out;
  }

  const DType dtype = std::get<0>(GetParam());
  const Heads heads = std::get<1>(GetParam()).heads;
  const bool latent = std::get<1>(GetParam()).latent;
  const int64_t window = std::get<2>(GetParam());
  const int64_t key_size = heads.head_size + heads.rope_size;
  const double scale = 1 / std::sqrt(static_cast<double>(key_size));
  std::unique_ptr<ModelBackend> backend = cpu::make_model_backend();
  std::mt19937 random{1};
  const Array queries = noise(heads.query_heads, key_size);
  const Array keys = noise(heads.kv_heads, key_size);
  const Array values = noise(heads.kv_heads, heads.value_size);
  mutable double all_errors = 0, all_squares = 0;

  const Placement placement{.backend = *backend, .kv_dtype = dtype};
  const MemoryPlan memory{.pages = {ceil_div(kLong, kPageSize)}};
  CacheGroups groups;
  Placer placer{placement, &memory, groups, {}};
  KvCacheGroup& group = groups.attention.join({.heads = heads,
                                               .rope = {{0}},
                                               .scale = scale,
                                               .window = window,
                                               .latent = latent,
                                               .sees_spans = true},
                                              placer);
  const KvCache& cache = group.cache_of(nullptr, placer);
  std::vector<PageList> pages{1};
};

TEST_P(PackedKvCache, IsRightAndHasTheSameBitsInAnySteps) {
  std::vector<float> pieces;
  for (int64_t begin = 0; const int64_t end : {1, 2, 3, 8, 63, 64, 65, 131, 132, int{kTokens}}) {
    std::ranges::copy(run(chain({std::exchange(begin, end), end})), std::back_inserter(pieces));
  }
  const std::vector<float> whole = run(chain({0, kTokens}));
  expect_right(whole, {0, kTokens}, [&](int64_t token) { return keys_of(token, token + 1); });
  EXPECT_EQ(pieces, whole);
}

TEST_P(PackedKvCache, KeysThatAreSplitAmongThreadsMergeToTheSameBits) {
  const ScopeExit restoring([] { set_threads(0); });
  const Range last{kLong - 28, kLong};
  for (int64_t begin = 0; begin < last.begin; begin += Batch::kMaxTokens) {
    run(chain({begin, std::min(begin + Batch::kMaxTokens, last.begin)}), false);
  }
  set_threads(1);
  const std::vector<float> alone = run(chain(last));
  EXPECT_TRUE(group.plan.passes[0].merges.empty());
  expect_right(alone, last, [&](int64_t token) { return keys_of(token, token + 1); });
  set_threads(7);
  EXPECT_EQ(run(chain(last)), alone);
  EXPECT_EQ(group.plan.passes[0].merges.empty(), window < kLong);
}

TEST_P(PackedKvCache, ASpanSeesBothWays) {
  const Range tokens{10, kTokens};
  const Range span{50, 135};
  run(chain({0, tokens.begin}), false);
  const std::vector<float> causal = run(chain(tokens));
  Batch batch = chain(tokens);
  for (int64_t token = span.begin; token < span.end; ++token) {
    batch.tokens[token - tokens.begin].span_end = span.end;
  }
  const std::vector<float> got = run(batch);
  expect_right(got, tokens, [&](int64_t token) {
    return keys_of(token, span.contains(token) ? span.end : token + 1);
  });
  const int64_t before = (span.begin - tokens.begin) * heads.query_heads * heads.value_size;
  EXPECT_TRUE(std::equal(got.begin(), got.begin() + before, causal.begin()));
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, PackedKvCache,
    testing::Combine(testing::Values(DType::kFloat32, DType::kFloat16, DType::kBfloat16,
                                     DType::kInt8, DType::kInt4),
                     testing::Values(KvCacheShape{{4, 2, 64, 64}}, KvCacheShape{{3, 1, 6, 6}},
                                     KvCacheShape{{3, 1, 30, 24}}, KvCacheShape{{2, 2, 22, 80, 10}},
                                     KvCacheShape{.heads = {3, 1, 72, 72, 8}, .latent = true}),
                     testing::Values(kMaxPosition, 37)),
    [](const auto& each) {
      return testing::PrintToString(std::get<DType>(each.param)) + "_" + std::to_string(each.index);
    });

}  // namespace
}  // namespace foveal::engine
