// Some activations of the latest tokens, for a later token to pool or to convolve. They are paged
// like any window's keys, so they are shared, rolled back and stored in the same way.
#pragma once

#include "runtime/kv_cache_group.hpp"

namespace foveal::engine {

class RecentRowsGroup {
 public:
  /// A token keeps `parts` rows of `size`. The last of each `ratio` reads `taps` tokens, up to
  /// itself and `dilation` apart. With `overlap`, the later half of those give their second row.
  struct Key {
    int64_t size, parts = 1;
    int64_t taps, dilation = 1, ratio = 1;
    bool overlap = false;

    bool operator==(const Key&) const = default;
  };

  RecentRowsGroup(const Key& key, Placer& placer);

  const KvCache& cache_of(const void* owner, Placer& placer) {
    return rows_.cache_of(owner, placer);
  }
  void prepare(const Forward& forward);
  /// Stores x [tokens, parts * size], and gives all of the cache as the rows that the links count.
  Tensor store(const Forward& forward, const Tensor& x, const KvCache& cache) const;

  const Key key;
  // Of the latest batch.
  Tensor links;   // as Convolution's, for each token that reads
  Tensor phases;  // int64: each token's place among its `ratio`

 private:
  KvCacheGroup rows_;
  Array all_links_, all_phases_;
  std::vector<int32_t> words_;
  std::vector<int64_t> places_;
};

}  // namespace foveal::engine
