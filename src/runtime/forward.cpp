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

void multiply(const Forward& forward, std::string_view name, const Tensor& x, const Norm& norm,
              const Weights& weights, const Tensor& out, bool add) {
  forward.run(gemm_work(name, weights, static_cast<double>(x.shape[0]), 1),
              [&](ModelBackend& backend) { backend.project(x, norm, weights, out, add); });
}

OpRecord attention_work(const Plan& plan, const KvCache& cache, int64_t page_bytes) {
  OpRecord work{"attention", is_quantized(cache.dtype) ? DType::kInt8 : cache.dtype};
  const int64_t key_operations =
      2 * plan.heads.query_heads * (plan.key_size() + plan.heads.value_size);
  for (const Pass& pass : plan.passes) {
    for (const auto& request : pass.requests) {
      const int64_t most = plan.lists ? plan.lists->size : request.keys.size();
      const int64_t read = std::min(request.keys.size(), most * request.queries);
      work.bytes += static_cast<double>(read * page_bytes) / static_cast<double>(cache.page_size);
      for (int64_t query = 0; query < request.queries; ++query) {
        work.operations += static_cast<double>(
            std::min(plan.visible_keys(request, query).size(), most) * key_operations);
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

Tensor for_each_head(const Tensor& x, int64_t heads) {
  Tensor view = heads_of(x, heads, x.shape[1]);
  view.strides[1] = 0;
  return view;
}

/// Each rank has a part of the vocabulary, and gives zeros for the rest.
void Forward::embed(const PlacedLinear& table, float scale, const Tensor& out) const {
  const auto look_up = [&](const Weights& weights, const Tensor& rows) {
    run({"embedding"}, [&](ModelBackend& backend) { backend.embed(weights, ids, scale, rows); });
  };
  look_up(*table.weights, out);
  if (table.down) {
    const Tensor low = take(table.down->inputs);
    look_up(*table.down, low);
    multiply(*this, "LoRA", low, {}, *table.adapters[0].up, out, true);
  }
  all_reduce(out);
}

void Forward::embed_images(int64_t part, const Tensor& out, bool add) const {
  const Tensor own = slice(image_embeddings, 1, Range{0, out.shape[1]}.shift(part * out.shape[1]));
  for (Range taken; const Range embedded : batch->embedded) {
    taken = {taken.end, taken.end + embedded.size()};
    norm_gate_add({.x = slice(own, 0, taken), .kept = add ? 1.0F : 0.0F}, slice(out, 0, embedded));
  }
}

void Forward::norm_gate_add(const NormGateAdd& how, const Tensor& out) const {
  run({"norm"}, [&](ModelBackend& backend) { backend.norm_gate_add(how, out); });
}

Tensor Forward::project(std::string_view name, const Tensor& x, const Norm& norm,
                        const PlacedLinear& linear) const {
  const Tensor out = take(linear.outputs);
  project(name, x, norm, linear, out, false);
  return out;
}

void Forward::project(std::string_view name, const Tensor& x, const Norm& norm,
                      const PlacedLinear& linear, const Tensor& out, bool add) const {
  const auto scratch = [&](int64_t features) { return arena.take(x.shape[0], features); };
  const Tensor low = linear.down ? scratch(linear.down->outputs) : Tensor();
  if (linear.down) multiply(*this, "LoRA", x, norm, *linear.down, low, false);

  const Gate::Kind gate = linear.late_gate.kind;
  const Tensor sums = gate == Gate::kNone ? out : scratch(2 * linear.outputs);
  if (!linear.clipped.empty()) {
    const Tensor inputs = scratch(linear.inputs);
    const Tensor unclipped = scratch(sums.shape[1]);
    for (Range own; const auto& [input_bounds, output_bounds, weights] : linear.clipped) {
      own = {own.end, own.end + weights->outputs};
      const Tensor outputs = slice(unclipped, 1, {0, own.size()});
      norm_gate_add({.x = x, .norm = &norm, .bounds = input_bounds}, inputs);
      multiply(*this, name, inputs, {}, *weights, outputs, false);
      norm_gate_add({.x = outputs, .kept = add ? 1.0F : 0.0F, .bounds = output_bounds},
                    slice(sums, 1, own));
    }
  } else if (linear.input_order) {
    const Tensor normed = norm ? scratch(linear.inputs) : x;
    const Tensor ordered = scratch(linear.inputs);
    if (norm) norm_gate_add({x, &norm}, normed);
    run({"act-order"}, [&](ModelBackend& backend) {
      backend.gather_features(normed, linear.input_order, ordered);
    });
    multiply(*this, name, ordered, {}, *linear.weights, sums, add);
  } else {
    multiply(*this, name, x, norm, *linear.weights, sums, add);
  }
  for (const auto& [ranks, outputs, up] : linear.adapters) {
    multiply(*this, "LoRA", slice(low, 1, ranks), {}, *up, slice(sums, 1, outputs), true);
  }
  if (gate == Gate::kNone) return;
  norm_gate_add({.x = slice(sums, 1, {linear.outputs, 2 * linear.outputs}),
                 .activation = gate == Gate::kGelu ? NormGateAdd::kGelu : NormGateAdd::kSilu,
                 .gate = slice(sums, 1, {0, linear.outputs})},
                out);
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
                     const Array& sinks, const Tensor& out, const Array& lists,
                     const Tensor& lse) const {
  Problem problem{.out = Rows(insert_axis(out, 0), false)};
  if (sinks) problem.sinks = Rows(sinks);
  if (lse.rank > 0) problem.lse = Rows(insert_axis(lse, 0), false);
  if (plan.lists) problem.key_indices = Rows(with_rank(slice(lists, 1, {0, plan.lists->size}), 4));
  run(profile ? attention_work(plan, cache, placement.backend.page_bytes(cache)) : OpRecord{},
      [&](ModelBackend& backend) { backend.attend(plan, problem, queries, cache); });
}

void Forward::fork_pages(size_t pool, const Tensor& array, int64_t rows) const {
  for (const Batch::Sequence& branch : batch->branches()) {
    if (branch.cached % kPageSize == 0) continue;
    const auto page_of = [&](const Batch::Sequence& sequence) {
      return slice(array, 0,
                   Range{0, rows}.shift(rows * sequence.pages[pool][branch.cached / kPageSize]));
    };
    run({"fork pages"}, [&](ModelBackend& backend) {
      backend.copy(page_of(batch->sequences[branch.trunk]), page_of(branch));
    });
  }
}

void Forward::all_reduce(const Tensor& x) const {
  if (placement.rank().count == 1) return;
  run({"all-reduce"},
      [&](ModelBackend&) { placement.cluster->all_reduce(x, placement.deterministic); });
}

}  // namespace foveal::engine
