// Dense attention: each batch entry is a request whose keys are one long page.
#include <cstdlib>

#include "attention/checks.hpp"
#include "attention/key_indices.hpp"
#include "attention/options.hpp"
#include "attention/planner.hpp"
#include "attention/run.hpp"
#include "backends/cpu/attention_backend.hpp"
#include "foveal/attention.hpp"

namespace foveal {
namespace {

void add_requests(Plan& plan, int64_t batch, int64_t queries, int64_t keys,
                  const AttentionOptions& options, const std::optional<Tensor>& key_lengths) {
  check_range("the batch size of q", batch, 0, kMaxQueries);
  check_range("the number of queries in q", batch * queries, 0, kMaxQueries);
  const std::vector<int64_t> lengths =
      key_lengths ? Argument("key_lengths", key_lengths).per_request(batch, 0, keys)
                  : std::vector<int64_t>(batch, keys);
  plan.page_size = kMaxPosition;
  std::vector<Request>& requests = plan.passes.emplace_back().requests;
  for (int64_t index = 0; index < batch; ++index) {
    plan.pages.push_back(index);
    requests.push_back({.batch = index,
                        .queries = queries,
                        .first_token = index * queries,
                        .keys = {0, lengths[index]},
                        .first_page = index});
  }
  place_queries(plan, options);
}

}  // namespace

void attention(const AttentionTensors& tensors, const AttentionOptions& options,
               const std::optional<Tensor>& key_lengths, const Execution& execution) {
  check_tensors(tensors);
  const Argument q = Argument("q", tensors.q).has_rank(4, "[batch, query heads, queries, size]");
  constexpr std::string_view kKeyAxes = "[batch, KV heads, keys, size]";
  const Argument k = Argument("k", tensors.k).has_rank(4, kKeyAxes);
  const Argument v = Argument("v", tensors.v).has_rank(4, kKeyAxes);
  const Argument q_rope = Argument("q_rope", tensors.q_rope).has_rank(4, "as q has");
  const int64_t batch = q->shape[0];
  const int64_t queries = q->shape[2];
  const int64_t keys = k->shape[2];
  const Heads heads{.query_heads = q->shape[1],
                    .kv_heads = k->shape[1],
                    .head_size = q->shape[3],
                    .value_size = v->shape[3],
                    .rope_size = q_rope ? q_rope->shape[3] : 0};
  Plan plan = start_plan(heads, options);

  k.has_shape({batch, heads.kv_heads, keys, heads.head_size}, "the batch and head size of q");
  v.has_shape({batch, heads.kv_heads, keys, heads.value_size}, "the batch, heads and keys of k");
  q_rope.has_shape({batch, heads.query_heads, queries, heads.rope_size}, "the first axes of q");
  Argument("k_rope", tensors.k_rope)
      .has_shape({batch, heads.kv_heads, keys, heads.rope_size},
                 "the first axes of k, and the size of q_rope");
  Argument("out", tensors.out)
      .has_shape({batch, heads.query_heads, queries, heads.value_size},
                 "[batch, query heads, queries, size of v]");
  Argument("lse", tensors.lse)
      .has_shape({batch, heads.query_heads, queries}, "[batch, query heads, queries]");

  add_requests(plan, batch, queries, keys, options, key_lengths);
  if (tensors.key_indices) {
    plan.lists = lists_of(*tensors.key_indices, std::array{batch, heads.kv_heads, queries},
                          "[batch, KV heads, queries]");
  }
  divide_work(plan, cpu::attention_backend().tiling(heads), {},
              std::abs(k->strides[1]) < std::abs(k->strides[2]));

  Problem problem;
  problem.q = Rows(*q);
  problem.k = Rows(*k);
  problem.v = Rows(*v);
  problem.out = Rows(tensors.out);
  if (tensors.lse) problem.lse = Rows(insert_axis(*tensors.lse, 3));
  if (tensors.q_rope && tensors.k_rope && heads.rope_size > 0) {
    problem.q_rope = Rows(*tensors.q_rope);
    problem.k_rope = Rows(*tensors.k_rope);
  }
  run_problem(plan, problem, tensors,
              {{batch, heads.query_heads, queries, keys}, 4, "[batch, query heads, queries, keys]"},
              execution);
}

void select_keys(const IndexerTensors& tensors, const AttentionOptions& options,
                 const std::optional<Tensor>& key_lengths, const Execution& execution) {
  check_tensors(tensors);
  const Argument q = Argument("q", tensors.q).has_rank(4, "[batch, heads, queries, size]");
  const Argument k = Argument("k", tensors.k).has_rank(4, "[batch, 1, keys, size]");
  const Argument out = Argument("out", tensors.out).has_rank(4, "[batch, 1, queries, chosen]");
  const int64_t batch = q->shape[0];
  const int64_t heads = q->shape[1];
  const int64_t queries = q->shape[2];
  const int64_t size = q->shape[3];
  Plan plan = start_plan({heads, 1, size, size}, options);
  k.has_shape({batch, 1, k->shape[2], size}, "the batch of q, one head, and the head size of q");
  out.has_shape({batch, 1, queries, out->shape[3]}, "[batch, 1, queries, chosen]");
  Argument("weights", tensors.weights).has_shape({batch, heads, queries}, "the first axes of q");
  add_requests(plan, batch, queries, k->shape[2], options, key_lengths);

  Selection selection{.q = Rows(*q), .k = Rows(*k), .out = Rows(*out)};
  if (tensors.weights) selection.weights = Rows(insert_axis(*tensors.weights, 3));
  run_selection(plan, selection, q->device, execution);
}

}  // namespace foveal
