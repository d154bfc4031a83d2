// Batched attention: one pass for each level of shared prefixes, then one for the requests' own
// keys.
#include "foveal/plan.hpp"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "attention/cache_layout.hpp"
#include "attention/devices.hpp"
#include "attention/key_indices.hpp"
#include "attention/options.hpp"
#include "attention/planner.hpp"
#include "attention/run.hpp"
#include "backends/cpu/attention_backend.hpp"

namespace foveal {
namespace {

constexpr int64_t kMaxPaddedItems = int64_t{1} << 24;
constexpr int64_t kSmallPage = 64;

/// [tokens, heads, size] as the one batch entry that holds every request.
Rows token_rows(const Tensor& tensor) { return Rows(insert_axis(tensor, 0), false); }

}  // namespace

struct AttentionPlan::State {
  State(const Batch& batch, const Heads& heads, const AttentionOptions& options)
      : plan(start_plan(heads, options)),
        cache(batch.keys, batch.layout),
        query_indptr(Argument("query_indptr", batch.query_indptr).indptr(kMaxQueries)),
        lengths(query_indptr.size() - 1) {
    require(query_indptr[0] == 0, "query_indptr begins at ", query_indptr[0],
            ", but must begin at 0");
    const int64_t requests = std::ssize(lengths);
    std::vector<int64_t> outer{0, requests};
    for (size_t level = 0; level < batch.prefixes.size(); ++level) {
      const std::string name = "prefixes[" + std::to_string(level) + "]";
      const std::string groups_name = name + ".request_indptr";
      const std::vector<int64_t> groups =
          Argument(groups_name, batch.prefixes[level].request_indptr).indptr(requests);
      for (const int64_t boundary : outer) {
        require(std::ranges::binary_search(groups, boundary), groups_name, " lacks ", boundary,
                ", but must run from 0 to the number of requests and divide the level before it");
      }
      add_pass(name + ".keys", batch.prefixes[level].keys, groups);
      outer = groups;
    }
    std::vector<int64_t> singly(requests + 1);
    std::iota(singly.begin(), singly.end(), 0);
    add_pass("keys", batch.keys, singly);

    plan.pages = cache.pages();
    plan.page_size = cache.page_size();
    place_queries(plan, options);
  }

  /// The queries of each group attend, as one request, to keys that follow those of earlier passes.
  void add_pass(const std::string& name, const Keys& keys, const std::vector<int64_t>& groups) {
    const std::vector<CacheLayout::Extent> extents = cache.add(name, keys, std::ssize(groups) - 1);
    Pass& pass = plan.passes.emplace_back();
    for (size_t group = 0; group < extents.size(); ++group) {
      const Range members{groups[group], groups[group + 1]};
      const int64_t before = members.empty() ? 0 : lengths[members.begin];
      const int64_t after = before + extents[group].keys;
      check_range("the number of keys of a request", after, 0, kMaxPosition);
      std::fill_n(lengths.begin() + members.begin, members.size(), after);
      if (!members.empty()) longest = std::max(longest, after);
      const int64_t first = query_indptr[members.begin];
      pass.requests.push_back({.first_query = first,
                               .queries = query_indptr[members.end] - first,
                               .first_token = first,
                               .keys = {before, after},
                               .first_page = extents[group].first_page,
                               .first_slot = extents[group].first_slot});
    }
  }

  void divide(Plan& whole) const {
    divide_work(whole, cpu::attention_backend().tiling(whole.heads), schedule, heads_adjacent);
  }

  /// The plan for lists of one shape. The latest is kept, since the next layer's are alike.
  std::shared_ptr<const Plan> with_lists(KeyLists lists) const {
    // A thread that finds it taken plans for itself, so a fork cannot leave it waiting.
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (lock && sparse && sparse->lists == lists) return sparse;
    const auto made = std::make_shared<Plan>(plan);
    made->lists = lists;
    divide(*made);
    if (lock) sparse = made;
    return made;
  }

  Plan plan;
  Schedule schedule;
  bool heads_adjacent = false;
  mutable std::mutex mutex;
  mutable std::shared_ptr<const Plan> sparse;
  CacheLayout cache;
  std::vector<int64_t> query_indptr;
  std::vector<int64_t> lengths;  // keys of each request, over the passes so far
  int64_t longest = 0;
};

AttentionPlan::AttentionPlan(const Batch& batch, const Heads& heads,
                             const AttentionOptions& options, const Schedule& schedule) {
  check_range("chunk_size", schedule.chunk_size, 0, kMaxPosition);
  check_range("padded_items", schedule.padded_items, 0, kMaxPaddedItems);
  check_range("threads", schedule.threads, 0, kMaxThreads);
  Heads resolved = heads;
  if (resolved.value_size == 0) resolved.value_size = heads.head_size;
  auto state = std::make_shared<State>(batch, resolved, options);
  // In small HND pages too, it is the heads together that make a long run of memory.
  state->heads_adjacent = batch.layout == KvLayout::kNHD || state->plan.page_size <= kSmallPage;
  state->schedule = schedule;
  state->divide(state->plan);
  state->schedule.padded_items = 0;  // which serve only a plan_buffer
  state_ = std::move(state);
}

void AttentionPlan::run(const AttentionTensors& tensors, const Execution& execution) const {
  const Plan& plan = state_->plan;
  const Heads& heads = plan.heads;
  const int64_t queries = std::ssize(plan.positions);
  check_tensors(tensors);
  const auto per_query = [&](const Argument& argument, int64_t size) {
    argument.has_shape({queries, heads.query_heads, size},
                       "the plan's [queries, query heads, size]");
    return token_rows(*argument);
  };

  Problem problem;
  problem.q = per_query({"q", tensors.q}, heads.head_size);
  problem.k = state_->cache.view({"k", tensors.k}, heads.kv_heads, heads.head_size);
  problem.v = state_->cache.view({"v", tensors.v}, heads.kv_heads, heads.value_size);
  problem.out = per_query({"out", tensors.out}, heads.value_size);
  require(tensors.q_rope.has_value() == (heads.rope_size > 0), "the plan's rope_size is ",
          heads.rope_size, ", but q_rope and k_rope are ", tensors.q_rope ? "given" : "missing");
  if (tensors.q_rope) {
    problem.q_rope = per_query({"q_rope", tensors.q_rope}, heads.rope_size);
    problem.k_rope =
        state_->cache.view({"k_rope", tensors.k_rope}, heads.kv_heads, heads.rope_size);
  }
  if (tensors.lse) {
    Argument("lse", tensors.lse).has_shape({queries, heads.query_heads}, "[queries, query heads]");
    problem.lse = token_rows(insert_axis(*tensors.lse, 2));
  }
  std::shared_ptr<const Plan> sparse;
  if (tensors.key_indices) {
    sparse = state_->with_lists(
        lists_of(*tensors.key_indices, std::array{heads.kv_heads, queries}, "[KV heads, queries]"));
  }
  run_problem(sparse ? *sparse : plan, problem, tensors,
              {{1, heads.query_heads, queries, state_->longest},
               3,
               "[query heads, queries, keys of the longest request]"},
              execution);
}

void AttentionPlan::select_keys(const IndexerTensors& tensors, const Execution& execution) const {
  const Plan& plan = state_->plan;
  const Heads& heads = plan.heads;
  const int64_t queries = std::ssize(plan.positions);
  check_tensors(tensors);
  const Argument q = Argument("q", tensors.q)
                         .has_shape({queries, heads.query_heads, heads.head_size},
                                    "the plan's [queries, query heads, size]");
  const Argument out = Argument("out", tensors.out).has_rank(3, "[1, queries, chosen]");
  out.has_shape({1, queries, out->shape[2]}, "[1, queries, chosen]");
  Argument("weights", tensors.weights)
      .has_shape({queries, heads.query_heads}, "[queries, query heads]");

  Selection selection{.q = token_rows(*q),
                      .k = state_->cache.view({"k", tensors.k}, heads.kv_heads, heads.head_size),
                      .out = Rows(insert_axis(*out, 0))};
  if (tensors.weights) selection.weights = token_rows(insert_axis(*tensors.weights, 2));
  run_selection(plan, selection, q->device, execution);
}

void AttentionPlan::upload(const Execution& execution) const {
  upload_plan(state_->plan, execution);
}

size_t AttentionPlan::workspace_bytes() const {
  return cpu::attention_backend().workspace_bytes(state_->plan);
}

std::vector<WorkItem> AttentionPlan::work_items() const {
  std::vector<WorkItem> items;
  for (int64_t level = 0; level < std::ssize(state_->plan.passes); ++level) {
    for (const Task& task : state_->plan.passes[level].tasks) {
      items.push_back({level, task.request, task.heads.begin, task.heads.size(), task.rows.begin,
                       task.rows.size(), task.keys.begin, task.keys.size(), task.valid()});
    }
  }
  return items;
}

}  // namespace foveal
