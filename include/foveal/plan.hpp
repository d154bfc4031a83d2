// Batched attention over ragged, paged and latent caches: plan once per step, run once per layer.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "foveal/attention.hpp"

namespace foveal {

/// The order of a cache's axes: tokens then heads (NHD), or heads then tokens (HND).
enum class KvLayout { kNHD, kHND };

/// Request b owns the tokens indptr[b] to indptr[b + 1] of k and v.
struct RaggedKeys {
  Tensor indptr;
};

/// Request b owns the pages indices[indptr[b]] to indices[indptr[b + 1]], all full but the last.
struct PageTable {
  Tensor indptr;
  Tensor indices;
  Tensor last_page_lengths;  // 1 to page_size; not read for a request with no pages
  int64_t page_size = 0;
};

using Keys = std::variant<RaggedKeys, PageTable>;

/// Keys that come before the requests' own, and are read once for all the requests that share
/// them. Group g is the requests request_indptr[g] to request_indptr[g + 1].
struct SharedPrefix {
  Tensor request_indptr;
  Keys keys;  // one entry per group, in the same cache as the requests' own
};

/// Index arrays are int32 or int64, in host memory, and are copied by the plan.
struct Batch {
  Tensor query_indptr;  // request b owns the rows query_indptr[b] to query_indptr[b + 1] of q
  Keys keys;
  std::vector<SharedPrefix> prefixes;  // outermost first; each level divides the one before it
  KvLayout layout = KvLayout::kNHD;
};

struct Heads {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_size = 0;   // of q and k
  int64_t value_size = 0;  // of v and out; 0 means head_size
  int64_t rope_size = 0;   // of q_rope and k_rope, for latent attention (MLA)

  bool operator==(const Heads&) const = default;
};

/// How the work is divided. Only chunk_size can change the bits of a result.
struct Schedule {
  bool split_kv = true;      // may the chunks of one request go to different threads?
  int64_t chunk_size = 0;    // keys that are summed before a merge; 0 chooses for each request
  int64_t padded_items = 0;  // if not 0, the number of work items, made up with invalid ones
  int threads = 0;           // 0 means foveal::threads()
};

/// A row is one query token of one query head; a KV head's rows go token by token.
struct WorkItem {
  int64_t level = 0;    // index of a prefix, or the number of prefixes for the requests' own keys
  int64_t request = 0;  // or group, in a prefix
  int64_t first_head = 0;
  int64_t heads = 0;  // KV heads
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_key = 0;
  int64_t keys = 0;
  bool valid = false;
};

/// Immutable: any number of threads may run one plan at once, each with its own workspace.
class FOVEAL_API AttentionPlan {
 public:
  AttentionPlan(const Batch& batch, const Heads& heads, const AttentionOptions& options = {},
                const Schedule& schedule = {});

  /// With N the number of queries in the batch:
  ///   q, out  [N, Hq, size]         lse   [N, Hq]
  ///   k, v    ragged: [tokens, Hkv, size] or, for HND, [Hkv, tokens, size]
  ///           paged: [pages, page_size, Hkv, size] or [pages, Hkv, page_size, size]
  ///           The head axis may be left out when Hkv is 1.
  ///   mask    broadcasts to [Hq, N, longest key length]; column j is a request's key j
  ///   key_indices  [Hkv or 1, N, any size], of a request's own keys with its prefixes first
  void run(const AttentionTensors& tensors, const Execution& execution = {}) const;

  /// As foveal::select_keys, for a plan with one KV head and no prefixes. q and k are as for run(),
  /// weights is [N, Hq], and out is [1, N, any size].
  void select_keys(const IndexerTensors& tensors, const Execution& execution = {}) const;

  /// Queues a copy of a padded plan to the execution's plan_buffer. A CUDA graph that has captured
  /// a run() with that buffer follows the plan that is there when it is replayed. The two may
  /// differ only in their index arrays, with as many queries in all; the later one's pages go
  /// unchecked.
  void upload(const Execution& execution) const;

  /// With this much workspace, and mask_tiles beside any mask, run() allocates nothing.
  /// With key_indices it keeps a workspace of its own.
  size_t workspace_bytes() const;

  /// In the order in which they are handed to threads.
  std::vector<WorkItem> work_items() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct AppendTensors {
  Tensor k;  // [N, Hkv, D]; for a latent cache, the latent [N, size]
  Tensor v;  // [N, Hkv, Dv]; for a latent cache, the rotary keys [N, size]
  Tensor k_cache;
  Tensor v_cache;
  double k_scale = 1;  // values are divided by their scale, then rounded to the cache's type
  double v_scale = 1;
};

/// Stores rows indptr[b] to indptr[b + 1] as the last tokens of request b. `pages` describes the
/// cache after the append, so a step can pass the query_indptr and table of its plan.
FOVEAL_API void append_kv(const AppendTensors& tensors, const Tensor& indptr,
                          const PageTable& pages, KvLayout layout = KvLayout::kNHD,
                          const Execution& execution = {});

}  // namespace foveal
