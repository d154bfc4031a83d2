#include "runtime/recent_rows_group.hpp"

#include "core/cache_rows.hpp"

namespace foveal::engine {

RecentRowsGroup::RecentRowsGroup(const Key& key, Placer& placer)
    : key(key),
      rows_({.heads = {.kv_heads = key.parts, .head_size = key.size},
             .rope = Rope::none(),
             .window = (key.taps - 1) * key.dilation + 1,
             .latent = true,
             .in_rows = true,
             .dtype = DType::kFloat32},
            placer),
      all_links_(placer.allocate(DType::kInt32, {Batch::kMaxTokens, key.taps + 2})),
      all_phases_(placer.allocate(DType::kInt64, {Batch::kMaxTokens})) {
  require(placer.pages(rows_.pool) * kPageSize * key.parts < INT32_MAX / 4,
          "the cache has too many pages");
}

void RecentRowsGroup::prepare(const Forward& forward) {
  rows_.place_tokens(forward);
  words_.clear();
  places_.clear();
  for (const Batch::Sequence& sequence : forward.batch->sequences) {
    for (int64_t index = sequence.cached; index < sequence.indices().end; ++index) {
      if (places_.emplace_back(index % key.ratio) != key.ratio - 1) continue;
      for (int64_t tap = 0; tap < key.taps; ++tap) {
        const int64_t seen = index - (key.taps - 1 - tap) * key.dilation;
        const int64_t part = key.overlap ? 2 * tap / key.taps : 0;
        const int64_t link = seen < 0
                                 ? int64_t{Convolution::kZeros}
                                 : 4 * (sequence.pages[rows_.pool].slot(seen) * key.parts + part) +
                                       Convolution::kRecent;
        words_.push_back(static_cast<int32_t>(link));
      }
      words_.insert(words_.end(), {-1, -1});
    }
  }
  links = forward.upload(words_, all_links_);
  phases = forward.upload(places_, all_phases_);
}

Tensor RecentRowsGroup::store(const Forward& forward, const Tensor& x, const KvCache& cache) const {
  rows_.store(forward, {HeadPart{heads_of(x, key.parts, key.size)}}, {}, cache);
  Tensor all = CacheRows(cache).keys();
  all.shape[1] *= all.shape[0];
  return without_first_axis(all);
}

}  // namespace foveal::engine
