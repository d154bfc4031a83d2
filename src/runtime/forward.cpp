#include "runtime/forward.hpp"

#include <cmath>

namespace foveal::engine {
namespace {

/// Of `rows` through each of `copies` such weights.
OpRecord gemm_work(std::string_view name, const Weights& weights, double rows, double copies) {
  const DType dtype = is_plain(weights.format) ? dtype_of(weights.format) : DType::kInt8;
  return {name, dtype, 2 * rows * copies * static_cast<double>(weights.parameters),
          copies * static_cast<double>(weights.bytes)};
}

OpRecord attention_work(const Plan& plan, const KvCache& cache, int64_t page_bytes) {
  OpRecord work{"attention", cache.dtype};
  const int64_t key_operations =
      2 * plan.heads.query_heads * (plan.key_size() + plan.heads.value_size);
  for (const Pass& pass : plan.passes) {
    for (const auto& request : pass.requests) {
      work.bytes += static_cast<double>(request.keys.size() * page_bytes) / kPageSize;
      for (int64_t query = 0; query < request.queries; ++query) {
        work.operations +=
            static_cast<double>(plan.visible_keys(request, query).size() * key_operations);
      }
    }
  }
  return work;
}

}  // namespace

Tensor heads_of(const Tensor& x, int64_t heads, int64_t size, int64_t first) {
  Tensor view = insert_axis(slice(x, 1, {first, first + size}), 1);
  view.shape[1] = heads;
  view.strides[1] = size;
  return view;
}

/// Each rank has a part of the vocabulary, and gives zeros for the rest.
void Forward::embed(const Weights& table, float scale, const Tensor& out) const {
  run({"embedding"}, [&](ModelBackend& backend) { backend.embed(table, ids, scale, out); });
  all_reduce(out);
}

void Forward::norm_gate_add(const NormGateAdd& how, const Tensor& out) const {
  run({"norm"}, [&](ModelBackend& backend) { backend.norm_gate_add(how, out); });
}

Tensor Forward::project(std::string_view name, const Tensor& x, const RmsNorm& norm,
                        const Weights& weights) const {
  const Tensor out = take(weights.outputs);
  project(name, x, norm, weights, out, false);
  return out;
}

void Forward::project(std::string_view name, const Tensor& x, const RmsNorm& norm,
                      const Weights& weights, const Tensor& out, bool add) const {
  run(gemm_work(name, weights, static_cast<double>(x.shape[0]), 1),
      [&](ModelBackend& backend) { backend.project(x, norm, weights, out, add); });
}

void Forward::project_heads(std::string_view name, const Tensor& x,
                            std::span<const std::shared_ptr<Weights>> weights,
                            const Tensor& out) const {
  const auto heads = static_cast<double>(weights.size());
  run(gemm_work(name, *weights[0], static_cast<double>(x.shape[0]), heads),
      [&](ModelBackend& backend) { backend.project_heads(x, weights, out); });
}

void Forward::add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                          const Tensor& out) const {
  const Weights& down = *experts.down[0];
  if (dry) take(experts.routing.chosen * (down.inputs + down.outputs));  // the backend's scratch
  const auto count = static_cast<double>(experts.down.size());
  const auto chosen =
      static_cast<double>(experts.routing.chosen) * count / static_cast<double>(logits.shape[1]);
  const auto tokens = static_cast<double>(x.shape[0]);
  const double used = count * (1 - std::pow(1 - chosen / count, tokens));  // if chosen at random
  OpRecord work = gemm_work("experts", *experts.gate_and_up[0], tokens * chosen / used, used);
  work.operations *= 1.5;
  work.bytes += used * static_cast<double>(down.bytes);
  run(work, [&](ModelBackend& backend) { backend.add_experts(x, logits, experts, out); });
}

void Forward::store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const KvCache& cache) const {
  run({"store keys"}, [&](ModelBackend& backend) { backend.store(keys, values, slots, cache); });
}

void Forward::attend(const Plan& plan, const HeadParts& queries, const KvCache& cache,
                     const Array& sinks, const Tensor& out) const {
  Problem problem{.out = Rows(insert_axis(out, 0), false)};
  if (sinks) problem.sinks = Rows(sinks);
  mask.apply(problem);
  run(profile ? attention_work(plan, cache, placement.backend.page_bytes(cache)) : OpRecord{},
      [&](ModelBackend& backend) { backend.attend(plan, problem, queries, cache); });
}

void Forward::all_reduce(const Tensor& x) const {
  if (placement.rank().count == 1) return;
  run({"all-reduce"},
      [&](ModelBackend&) { placement.cluster->all_reduce(x, placement.deterministic); });
}

}  // namespace foveal::engine
