// What sparse attention adds to a layer: keys that stand for several tokens, and an indexer that
// chooses which keys a token reads.
#pragma once

#include "model/builder.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {

inline constexpr int64_t kMostListed = 1 << 16;

/// Checks that pages hold whole keys of so many tokens, or the reverse.
int64_t checked_ratio(const Config& config, int64_t ratio);

/// Fills a cache of one head. With a ratio above 1, a key is pooled from its tokens' projections:
/// their mean or, with gates, a weighted sum. With overlap, half of it is from the key before's.
struct Compressor {
  struct Placed {
    void operator()(Forward& forward, const Tensor& x, const Norm& input_norm) const;

    const KvCacheGroup& group;
    const KvCache& cache;
    std::shared_ptr<PlacedLinear> inputs;
    Norm norm;
    Array gate_bias;
    const RecentRowsGroup* recent = nullptr;
    const KvCache* recent_cache = nullptr;
  };

  Placed place(Placer& placer) const { return place(placer, spec.heads.query_heads); }
  Placed place(Placer& placer, int64_t query_heads) const;

  AttentionSpec spec;
  Linear inputs;                 // the key, and then any gates
  std::vector<float> gate_bias;  // [ratio, gates]
  NormSpec norm;
  bool overlap = false;
};

/// Every rank runs all of it.
struct Indexer {
  struct Placed {
    /// Queries are made from `source`, and their weights from x. The lists go to `reader`.
    void select(Forward& forward, const Tensor& x, const Norm& input_norm, const Tensor& source,
                const Norm& source_norm, const KvCacheGroup& reader) const;

    Compressor::Placed store;
    std::shared_ptr<PlacedLinear> queries, weights;
    Norm query_norm;
  };

  /// With no weights yet.
  Indexer(Builder& builder, int64_t heads, int64_t size, Rope rope, int64_t ratio);

  Placed place(Placer& placer) const;

  Compressor keys;
  Linear queries;
  NormSpec query_norm;
  std::optional<Linear> weights;  // of the heads
};

}  // namespace foveal::engine
