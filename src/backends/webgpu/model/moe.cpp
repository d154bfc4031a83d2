#include "backends/webgpu/model/gemm.hpp"

#include "backends/webgpu/regions.hpp"
#include "core/error.hpp"

namespace foveal::webgpu {
namespace {

using Access = Launch::Access;

constexpr int64_t kMostExperts = 1024;  // whose ranks fit in workgroup memory

Array route(const Tensor& logits, const Routing& routing, const Tensor& fixed) {
  Array choices = Queue::get().scratch(DType::kInt32, {logits.shape[0] * routing.chosen, 2});
  Launch("route", 64, 64)
      .constant("MOST_EXPERTS", logits.shape[1])
      .constant("SCORING", routing.scoring)
      .flag("FIXED", bool{routing.fixed})
      .flag("BIASED", bool{routing.bias})
      .flag("SCALED", bool{routing.expert_scales})
      .flag("NORMALIZED", routing.normalized)
      .constant("CHOSEN", routing.chosen)
      .given("expert_groups", routing.groups)
      .given("kept_groups", routing.kept_groups)
      .given_float("scale", routing.scale)
      .reads("logits", logits, Access::kElements)
      .reads("bias", routing.bias, Access::kElements)
      .reads("scales", routing.expert_scales, Access::kElements)
      .reads("listed", fixed, Access::kElements)
      .writes("choices", choices)
      .run(logits.shape[0]);
  return choices;
}

Array group_choices(const Tensor& choices, int64_t experts, int64_t jobs, bool tiled) {
  Array order = Queue::get().scratch(DType::kInt32, {choices.shape[0] + 3 * jobs});
  Launch("group_choices")
      .constant("MOST_EXPERTS", experts)
      .given("experts", experts)
      .given("choice_count", choices.shape[0])
      .given("job_count", jobs)
      .given("job_rows", job_rows(tiled))
      .reads("choices", choices)
      .writes("routes", order, Access::kElements)
      .run(1);
  return order;
}

void add_some(const Tensor& x, const Tensor& logits, const Tensor& fixed, const Experts& experts,
              const Tensor& out, bool deterministic) {
  const int64_t count = logits.shape[1];
  const int64_t chosen = experts.routing.chosen;
  const int64_t rows = x.shape[0] * chosen;
  const bool tiled =
      deterministic || (x.shape[0] > kMostDirectRows && rows > kMostDirectRows * count);
  const int64_t jobs = std::min(rows, rows / job_rows(tiled) + count);
  const Array choices = route(logits, experts.routing, fixed);
  const Array order = group_choices(choices, count, jobs, tiled);

  const auto through = [&](const WeightsList& weights, const Tensor& input, int64_t sharing) {
    const Routes routes{order, rows, jobs, sharing};
    Array result = Queue::get().scratch(DType::kFloat32, {rows, weights[0]->outputs});
    multiply({input, result, pointers_to(weights), tiled, false, &routes});
    return result;
  };
  const Array results = through(experts.down, through(experts.gate_and_up, x, chosen), 1);
  Launch("mix_experts")
      .given("chosen", chosen)
      .reads("choices", choices)
      .reads("results", results)
      .writes("out", out)
      .run_over(out);
}

}  // namespace

void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts, const Tensor& out,
                 bool deterministic) {
  require(logits.shape[1] <= kMostExperts, "a layer has ", logits.shape[1],
          " experts, but on WebGPU may have at most ", kMostExperts);
  const Weights& down = *experts.down[0];
  const int64_t token_bytes = 4 * experts.routing.chosen * std::max(down.inputs, down.outputs);
  const auto choose = [&](const Region& region) {
    const int64_t multiplies = region[0].size() * experts.routing.chosen * down.parameters;
    return outer_axis(region, 1,
                      region[0].size() * token_bytes > Queue::scratch_bytes() ||
                          !fits(crop(x, region)) ||
                          static_cast<double>(multiplies) > Gpu::get().most_multiplies);
  };
  for_each_part(region_of(x), choose, [&](const Region& region) {
    const Array& fixed = experts.routing.fixed;
    add_some(crop(x, region, 1), crop(logits, region, 1), fixed ? crop(fixed, region, 1) : Tensor(),
             experts, crop(out, region, 1), deterministic);
  });
}

}  // namespace foveal::webgpu
