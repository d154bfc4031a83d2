#pragma once

#include <map>

#include "runtime/placer.hpp"

namespace foveal::engine {

/// Attention layers that differ only in their weights. They share slots, RoPE tables and a plan.
class KvCacheGroup {
 public:
  using Key = AttentionSpec;  // with this rank's heads

  KvCacheGroup(const Key& key, Placer& placer);

  /// The cache that this block writes, which is allocated if it is new. Each call adds a reader.
  const KvCache& cache_of(const Block* owner, Placer& placer);
  /// The whole batch's, with the group's rotations.
  void store(const Forward& forward, const HeadParts& keys, const Tensor& values,
             const KvCache& cache) const;
  /// Places all of the batch's tokens, and plans the attention of some of its sequences.
  void prepare(const Forward& forward, std::span<const Batch::Sequence> planned);
  /// Empties a plan, and keeps its memory.
  void start_plan(Plan& other, const Heads& heads, size_t passes) const;

  /// `table` is `rotations`, or a part of it.
  HeadPart rotated(const Tensor& x, const RmsNorm* norm = nullptr,
                   const Tensor* table = nullptr) const {
    return {x, norm, table ? table : &rotations, key.rope.interleaved};
  }

  const Key key;
  const Ring ring;
  const size_t pool;
  // Of the latest batch.
  Plan plan;
  Array rotations;        // of each token and then, with kept tokens, of its place in the ring
  Array query_rotations;  // the same, times any scale that queries have by their position

 private:
  int64_t recent_keys() const { return std::min(key.window, ring.size - ring.keep); }
  int64_t place_in_ring(int64_t position) const { return std::min(position, ring.size - 1); }
  void upload_rotations(const Forward& forward, bool scaled, const Array& out);
  void place_tokens(const Forward& forward);
  void add_requests(const Forward& forward, const Batch::Sequence& sequence);

  const KvCacheShape shape_;
  std::map<const Block*, KvCache> caches_;
  Array all_slots_;
  Tensor slots_;
  std::vector<float> table_;
  std::vector<int64_t> indices_;
};

/// Of one query head and one key.
constexpr int64_t key_operations(const Heads& heads) {
  return 2 * (heads.head_size + heads.rope_size + heads.value_size);
}

}  // namespace foveal::engine
