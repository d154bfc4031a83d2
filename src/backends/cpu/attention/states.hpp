// Where the softmax states of a task's rows are, and how they join across tasks and passes.
#pragma once

#include "backends/cpu/attention/softmax.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Calls visit(index, query, query head) for some of a task's states.
template <class Visitor>
void for_each_state(const Plan& plan, const Task& task, Range states, const Visitor& visit) {
  const int64_t group = plan.group_size();
  for (int64_t index = states.begin; index < states.end;) {
    const int64_t kv_head = task.heads.begin + index / task.rows.size();
    const int64_t row = task.rows.begin + index % task.rows.size();
    const int64_t end = std::min(states.end, index + task.rows.end - row);
    for (int64_t query = row / group, member = row % group; index < end; ++index) {
      visit(index, query, kv_head * group + member);
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
  }
}

/// Merges the states that split tasks left for state `index` of `merge`.
inline float* join_chunks(const AttentionRun& run, const Softmax& softmax, const Task& merge,
                          int64_t index) {
  const int64_t chunks = run.pass.requests[merge.request].chunks(merge.keys).size();
  float* total = run.split_states + (merge.first_state + index) * softmax.stride();
  for (int64_t chunk = 1; chunk < chunks; ++chunk) {
    softmax.merge(total, total + chunk * merge.states() * softmax.stride());
  }
  return total;
}

/// Joins a row's state to those of earlier passes. Gives the whole after the last, and else null.
inline float* join_passes(const AttentionRun& run, const Softmax& softmax, const Request& request,
                          int64_t query, int64_t head, float* state) {
  if (run.plan.passes.size() == 1) return state;
  const int64_t row = (request.first_query + query) * run.plan.heads.query_heads + head;
  float* carried = run.carried_states + row * softmax.stride();
  if (&run.pass == &run.plan.passes.front()) softmax.clear(carried, 1);
  softmax.merge(carried, state);
  return &run.pass == &run.plan.passes.back() ? carried : nullptr;
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
