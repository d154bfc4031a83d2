// The one attention problem that every backend solves. Dense, ragged, paged and latent attention
// differ only in the page list, and a shared prefix is an earlier pass over the same rows.
#pragma once

#include <optional>
#include <vector>

#include "core/arithmetic.hpp"
#include "core/tensor.hpp"
#include "foveal/plan.hpp"

namespace foveal {

/// Bounds every position, offset and window, so that their sums cannot overflow.
inline constexpr int64_t kMaxPosition = int64_t{1} << 52;
inline constexpr int64_t kMaxHeadSize = 1024;

/// Queries that attend to one run of keys.
struct Request {
  int64_t batch = 0;        // of q, out, lse and mask
  int64_t first_query = 0;  // on their token axis
  int64_t queries = 0;
  int64_t first_token = 0;  // in Plan::positions
  Range keys;               // positions
  int64_t first_page = 0;   // in Plan::pages
  int64_t first_slot = 0;   // of the first key, from the start of that page
  int64_t chunk_size = 0;   // chunks begin at its multiples
  int64_t reach = 0;        // keys that it sees to the left of the plan's window

  /// The numbers of the chunks that hold `some` of the keys.
  Range chunks(Range some) const {
    return {some.begin / chunk_size, ceil_div(some.end, chunk_size)};
  }
};

/// Some rows of a request, for some KV heads, over whole chunks of their keys.
struct Task {
  int64_t request = 0;
  Range heads;
  Range rows;  // row = query * group size + head within the group
  Range keys;
  /// If the rows' keys are split among tasks, each chunk leaves its states in the workspace, from
  /// this index on, ordered [chunk][head][row]. Otherwise -1.
  int64_t first_state = -1;

  bool valid() const { return !rows.empty(); }
  bool split() const { return first_state >= 0; }
  int64_t states() const { return heads.size() * rows.size(); }
};

/// Chunks are always merged one by one in the order of their keys, by the task that holds them
/// all or else by a merge. So how the work is divided never changes the bits of a result.
struct Pass {
  std::vector<Request> requests;
  std::vector<Task> tasks;   // costliest first
  std::vector<Task> merges;  // one over all the keys of each split group of rows
};

/// Positions are turned in two steps: to a multiple of kPeriod in float64, then by a table.
struct RotaryTable {
  static constexpr int64_t kPeriod = 64;

  bool interleaved = false;
  std::vector<double> frequencies;  // [pairs], radians per position
  std::vector<float> cosines;       // [kPeriod, pairs]
  std::vector<float> sines;
  std::vector<int64_t> query_shifts;  // per token, relative to its keys

  explicit operator bool() const { return !frequencies.empty(); }
};

/// Sparse attention: each query reads the keys in a list of its own. Tasks, chunks and tiles then
/// count places in that list, and no longer positions.
struct KeyLists {
  int64_t size = 0;
  bool per_head = false;  // or else one list serves all KV heads

  bool operator==(const KeyLists&) const = default;
};

struct Plan {
  Heads heads;
  double scale = 1;
  float softcap = 0;  // 0 means none
  int64_t left = 0;   // a query at p sees p - left to p + right
  int64_t right = 0;
  RotaryTable rotary;
  std::optional<KeyLists> lists;
  bool queries_apart = false;  // as lists make them: no query's bits then depend on another

  std::vector<int64_t> positions;  // per query token
  std::vector<int64_t> pages;
  int64_t page_size = 0;
  std::vector<Pass> passes;
  std::vector<Task>
      uncut_tasks;  // the planner's scratch, kept so that planning again allocates nothing

  int64_t padded_items = 0;
  int threads = 1;
  int64_t most_task_heads = 0;
  int64_t most_task_states = 0;
  int64_t split_states = 0;

  int64_t group_size() const { return heads.query_heads / heads.kv_heads; }
  int64_t key_size() const { return heads.head_size + heads.rope_size; }
  /// Between passes, every row's state waits in the workspace.
  int64_t carried_states() const {
    return passes.size() > 1 ? std::ssize(positions) * heads.query_heads : 0;
  }
  Range visible_keys(const Request& request, int64_t query) const {
    const int64_t position = positions[request.first_token + query];
    return request.keys.intersect({position - left - request.reach, position + right + 1});
  }
  /// What its tasks go over: those keys, or the places of its list.
  Range places(const Request& request, int64_t query) const {
    const Range keys = visible_keys(request, query);
    return lists && !keys.empty() ? Range{0, lists->size} : keys;
  }
  /// The most rows of a KV head that may share a tile of keys.
  int64_t rows_together(const Request& request) const {
    return group_size() * (lists || queries_apart ? 1 : request.queries);
  }
};

/// The checked arrays of one run. An optional one is false when absent.
struct Problem {
  Rows q, k, v, out;
  Rows q_rope, k_rope;
  Rows lse;
  Rows mask;        // features are key positions
  Rows mask_tiles;  // tokens and features count tiles
  Rows alibi_slopes, sinks;
  Rows key_indices;  // int32 lists, by KV head. Any that a query may not see is skipped.
  double k_scale = 1;
  double v_scale = 1;
  bool rounds_queries = false;  // to the keys' type, if that is faster
};

/// The checked arrays of an indexer, which scores the visible keys of a plan with one KV head.
struct Selection {
  Rows q, k;
  Rows weights;  // one feature for each head
  Rows out;      // int32, of one head
  /// The tokens that a key stands for. Those of each chosen key are listed, and then the ratio - 1
  /// after the last visible one's, which no key stands for yet.
  int64_t ratio = 1;
  bool rounds_queries = false;

  int64_t count() const { return out.size / ratio; }  // of keys to choose
};

/// Copies token i of `source` [1, heads, tokens, size], times `factor`, to slots[i] of `cache`.
struct Append {
  Rows source;
  Rows cache;
  int64_t heads = 0;
  int64_t page_size = 0;
  std::span<const int64_t> slots;  // page * page_size + place in the page
  float factor = 1;
};

}  // namespace foveal
