// One decode step for two requests over a paged cache. With zero queries, every key weighs the
// same, so each result is the mean of its request's values.
#include <cstdio>
#include <foveal/plan.hpp>
#include <vector>

int main() {
  using foveal::Tensor;
  const std::vector<float> cache{5, 6, 3, 0, 1, 2};
  const std::vector<float> q(2);
  std::vector<float> out(2);

  // Request 0 has three tokens in pages 2 and 1; request 1 has two in page 0.
  const std::vector<int32_t> queries{0, 1, 2};
  const std::vector<int32_t> indptr{0, 2, 3};
  const std::vector<int32_t> indices{2, 1, 0};
  const std::vector<int32_t> last_lengths{1, 2};
  const foveal::PageTable pages{Tensor::of(indptr), Tensor::of(indices), Tensor::of(last_lengths),
                                2};
  const foveal::AttentionPlan plan({.query_indptr = Tensor::of(queries), .keys = pages},
                                   {.query_heads = 1, .kv_heads = 1, .head_size = 1});

  constexpr auto kType = foveal::DType::kFloat32;
  const Tensor kv(cache.data(), kType, {3, 2, 1, 1});  // [pages, page size, heads, size]
  plan.run(
      {.q = {q.data(), kType, {2, 1, 1}}, .k = kv, .v = kv, .out = {out.data(), kType, {2, 1, 1}}});
  std::printf("%.2f %.2f\n", out[0], out[1]);
}
