#pragma once

#include <map>

#include "runtime/placer.hpp"

namespace foveal::engine {

/// Attention layers that differ only in their weights. They share slots, RoPE tables and a plan.
class KvCacheGroup {
 public:
  using Key = AttentionSpec;  // with this rank's heads

  KvCacheGroup(const Key& key, Placer& placer);

  /// The cache that this part of a model writes, which is allocated if it is new.
  const KvCache& cache_of(const void* owner, Placer& placer);
  /// For a model that keeps no keys. With another size, what the cache held is lost.
  void resize(int64_t pages, ModelBackend& backend);
  /// The whole batch's, with the group's rotations. Each row is a token that ends a key.
  void store(const Forward& forward, const HeadParts& keys, const Tensor& values,
             const KvCache& cache) const;
  /// Finds the slots and the rotations of the batch's tokens.
  void place_tokens(const Forward& forward);
  /// Does that, and plans the attention of some of its sequences.
  void prepare(const Forward& forward, std::span<const Batch::Sequence> planned);
  /// Empties a plan, and keeps its memory.
  void start_plan(Plan& other, const Heads& heads, size_t passes) const;

  /// `table` is `rotations`, or a part of it.
  HeadPart rotated(const Tensor& x, const Norm* norm = nullptr,
                   const Tensor* table = nullptr) const {
    if (!rotates_) return {x, norm};
    return {x, norm, table ? table : &rotations, key.rope.interleaved};
  }

  const Key key;
  const Ring ring;
  const size_t pool;
  // Of the latest batch.
  Plan plan;
  Array rotations;         // of each new key and then, with kept tokens, of its place in the ring
  Array query_rotations;   // of each token, times any scale that queries have by their position
  Array output_rotations;  // back from those, if the values are rotated
  Array lists;             // int32 [tokens, key.listed], as the latest indexer left them

 private:
  int64_t recent_keys() const { return std::min(key.window, ring.size - ring.keep); }
  int64_t place_in_ring(int64_t position) const { return std::min(position, ring.size - 1); }
  bool ends_key(int64_t index) const { return (index + 1) % key.ratio == 0; }
  /// Which of a sequence's pages holds a key.
  int64_t page_of(int64_t own_key) const { return ((own_key + 1) * key.ratio - 1) / kPageSize; }
  Array allocate_rotations(Placer& placer) const;
  void upload_rotations(const Forward& forward, const Array& out);
  void add_requests(const Forward& forward, const Batch::Sequence& sequence);
  void add_request(const Forward& forward, const Batch::Sequence& sequence, Range rows,
                   int64_t span_end);

  const bool rotates_ = key.rope != Rope::none();
  const KvCacheShape shape_;
  std::map<const void*, KvCache> caches_;
  Array all_slots_;
  Tensor slots_;
  int64_t trunk_keys_ = 0;  // of those, before any of a branch
  std::vector<float> table_;
  std::vector<int64_t> indices_;
};

/// Of one query head and one key.
constexpr int64_t key_operations(const Heads& heads) {
  return 2 * (heads.head_size + heads.rope_size + heads.value_size);
}

}  // namespace foveal::engine
