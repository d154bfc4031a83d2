#pragma once

#include "runtime/kv_cache_group.hpp"

namespace foveal::engine {

/// Layers of MLA. It decides which sequences are absorbed, and which expanded.
class MlaCacheGroup {
 public:
  struct Key {
    AttentionSpec absorbed;
    Heads expanded;  // the few that are expanded together

    bool operator==(const Key&) const = default;
  };
  struct Expansion {
    Range rows;
    Tensor slots;  // of all its keys
    Plan plan;
  };

  MlaCacheGroup(const Key& key, Placer& placer);

  const KvCache& cache_of(const Block* owner, Placer& placer);
  void prepare(const Forward& forward);

  const Key key;
  KvCacheGroup latents;
  KvCache expanded;  // in which key i has slot i
  Array counting;    // 0, 1, 2, ...
  // Of the latest batch, whose first rows are absorbed.
  int64_t absorbed_rows = 0;
  std::vector<Expansion> expansions;

 private:
  /// For each query and key, of all heads.
  int64_t operations_saved() const;
  bool expands(const Forward& forward, Range indices) const;
  void plan_expansion(const Forward& forward, const Batch::Sequence& sequence, int64_t first_slot);

  Array slots_;
  std::vector<int64_t> indices_;
};

}  // namespace foveal::engine
