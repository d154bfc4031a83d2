#include "model/forward.hpp"

#include <cmath>

namespace foveal {
namespace {

/// Of `rows` through each of `copies` such weights.
OpRecord product_work(std::string_view name, const Weights& weights, double rows, double copies) {
  const DType dtype = is_plain(weights.format) ? dtype_of(weights.format) : DType::kInt8;
  return {name, dtype, 2 * rows * copies * static_cast<double>(weights.parameters),
          copies * static_cast<double>(weights.bytes)};
}

OpRecord attention_work(const Plan& plan, const Cache& cache, int64_t page_bytes) {
  OpRecord work{"attention", cache.dtype};
  const int64_t key_operations =
      2 * plan.heads.query_heads * (plan.key_size() + plan.heads.value_size);
  for (const Pass& pass : plan.passes) {
    for (const Request& request : pass.requests) {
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

Tensor upload(ModelBackend& backend, std::span<const int64_t> values, const Tensor& array) {
  const Tensor part = slice(array, 0, {0, std::ssize(values)});
  backend.write(Tensor::of(values), part);
  return part;
}

Forward::Forward(Forward& whole, const Step& step, const Tensor& rows)
    : Forward(whole.backend, step,
              slice(whole.memory_, 0, {whole.block_start_, whole.memory_.shape[0]}),
              whole.residual.shape[1], whole.profile_) {
  this->rows = &rows;
  blend({.x = whole.residual, .rows = &rows}, residual);
}

Tensor Forward::take(int64_t rows, int64_t features) {
  Tensor taken = insert_axis(slice(memory_, 0, {used_, used_ + features}), 0);
  taken.shape[0] = rows;
  taken.strides[0] = row_floats(features);
  used_ += round_up(rows * row_floats(features), 64);  // as a GPU's bindings are aligned
  return taken;
}

Tensor Forward::keep(int64_t features) {
  const Tensor kept = take(step.size(), features);
  block_start_ = used_;
  return kept;
}

void Forward::embed(const Weights& table, float scale, const Tensor& out) {
  timed("embedding", [&] { backend.embed(table, tokens, scale, out); });
  sum_over_ranks(out);
}

void Forward::blend(const Blend& how, const Tensor& out) {
  timed("norm", [&] { backend.blend(how, out); });
}

Tensor Forward::normalize(const Tensor& x, const Norm& norm) {
  const Tensor out = take(x.shape[0], x.shape[1]);
  blend({x, &norm}, out);
  return out;
}

Tensor Forward::project(std::string_view name, const Tensor& x, const Norm& norm,
                        const Weights& weights) {
  const Tensor out = take(x.shape[0], weights.outputs);
  project_into(name, x, norm, weights, out);
  return out;
}

void Forward::project_into(std::string_view name, const Tensor& x, const Norm& norm,
                           const Weights& weights, const Tensor& out, bool add) {
  record(profile_, product_work(name, weights, static_cast<double>(x.shape[0]), 1),
         [&] { backend.project(x, norm, weights, out, add); });
}

void Forward::project_heads(std::string_view name, const Tensor& x,
                            std::span<const std::shared_ptr<Weights>> weights, const Tensor& out) {
  record(profile_,
         product_work(name, *weights[0], static_cast<double>(x.shape[0]),
                      static_cast<double>(weights.size())),
         [&] { backend.project_heads(x, weights, out); });
}

void Forward::add_to_residual(std::string_view name, const Tensor& x, const Weights& weights,
                              const Norm& norm, float scale) {
  const Tensor result = norm ? take(x.shape[0], weights.outputs) : residual;
  // The residual goes into a sum over the ranks only once.
  project_into(name, x, {}, weights, result, !norm && (!weights.partial || backend.rank().leads()));
  if (weights.partial) sum_over_ranks(result);
  if (norm) blend({.x = result, .norm = &norm, .factor = scale, .kept = scale}, residual);
}

void Forward::add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                          const Tensor& out) {
  const auto count = static_cast<double>(experts.down.size());
  const auto chosen =
      static_cast<double>(experts.routing.chosen) * count / static_cast<double>(logits.shape[1]);
  const auto tokens = static_cast<double>(x.shape[0]);
  const double used = count * (1 - std::pow(1 - chosen / count, tokens));  // if chosen at random
  OpRecord work = product_work("experts", *experts.gate_and_up[0], tokens * chosen / used, used);
  work.operations *= 1.5;
  work.bytes += used * static_cast<double>(experts.down[0]->bytes);
  record(profile_, work, [&] { backend.add_experts(x, logits, experts, out); });
}

void Forward::store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const Cache& cache) {
  timed("store keys", [&] { backend.store(keys, values, slots, cache); });
}

void Forward::attend(const Plan& plan, const HeadParts& queries, const Cache& cache,
                     const Array& sinks, const Tensor& out) {
  record(profile_, profile_ ? attention_work(plan, cache, backend.page_bytes(cache)) : OpRecord{},
         [&] { backend.attend(plan, queries, cache, sinks, out); });
}

void Forward::apply_delta_rule(const DeltaProblem& problem) {
  const auto state =
      static_cast<double>(problem.heads() * problem.key_size() * problem.value_size());
  record(profile_,
         {"delta rule", DType::kFloat32, 6 * state * static_cast<double>(step.size()),
          4 * state * static_cast<double>(step.parts.size())},
         [&] { backend.apply_delta_rule(problem); });
}

void Forward::sum_over_ranks(const Tensor& x) {
  if (backend.rank().count > 1) timed("sum over ranks", [&] { backend.sum_over_ranks(x); });
}

void Forward::gather_from_ranks(const Tensor& x) {
  if (backend.rank().count > 1) timed("gather from ranks", [&] { backend.gather_from_ranks(x); });
}

}  // namespace foveal
