// What each target compiles for the attention library.
#pragma once

#include <algorithm>

#include "backends/cpu/thread_pool.hpp"
#include "core/attention_backend.hpp"

namespace foveal::cpu {

/// A request with no more rows is bound by reading its keys. Its tiles are short, so that several
/// heads of one, and of the one ahead, fit the core's cache.
inline constexpr int64_t kFewRows = 32;
inline constexpr int64_t kFewRowsTileKeys = 64;

/// Floats in one row's softmax state, on any target.
constexpr int64_t state_floats(const Heads& heads) { return round_up(heads.value_size, 32) + 32; }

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

struct KvCacheOperands;

struct AttentionRun {
  const Plan& plan;
  const Problem& problem;
  const KvCacheOperands* cache;  // if set, in place of the problem's queries, keys and values
  const Pass& pass;
  float* split_states;
  float* carried_states;  // [token][query head]
};

struct AttentionKernels {
  int64_t tile_rows;
  int64_t (*scratch_bytes)(const Plan& plan);  // for one thread
  void (*attend)(const AttentionRun& run, const Task& task, std::byte* scratch, Worker worker);
  /// Merges and finishes some of a merge's states.
  void (*merge)(const AttentionRun& run, const Task& merge, Range states);
};

class TopKeys;

struct IndexerRun {
  const Plan& plan;
  const Plan& shape;  // of its largest task, with no values
  const Selection& selection;
};

/// Over a caller's own arrays.
struct LibraryKernels : AttentionKernels {
  int64_t (*indexer_bytes)(const Plan& shape);  // for one thread
  /// Offers a task's keys, in order, to each of its queries.
  void (*score_keys)(const IndexerRun& run, const Task& task, std::span<TopKeys> best,
                     std::byte* scratch, Worker worker);
};

/// For one thread.
constexpr int64_t delta_scratch_floats(int64_t key_size, int64_t value_size) {
  const int64_t keys = round_up(key_size, 16);
  const int64_t values = round_up(value_size, 16);
  return 2 * kDeltaChunk * (keys + 16 + values + kDeltaChunk) + keys * values +
         delta_log_floats(key_size, value_size);
}

struct DeltaKernels {
  void (*run_chunk)(const DeltaProblem& problem, const DeltaJob& job, int64_t head, float* scratch);
};

/// Each does the given part of the op of the same name.
struct RowKernels {
  void (*append)(const Append& append, Range tokens);
  void (*classify_mask)(const Tensor& mask, const Tensor& tiles, Range tile_rows);
  void (*merge_states)(std::span<const AttentionState> states, const AttentionState& result,
                       Range rows);
  void (*softcap)(const Tensor& x, float cap, const Tensor& out, Range elements);
};

}  // namespace foveal::cpu
