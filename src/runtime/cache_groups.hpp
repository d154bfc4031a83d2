#pragma once

#include <deque>

#include "runtime/mla_cache_group.hpp"
#include "runtime/recent_rows_group.hpp"
#include "runtime/recurrent_cache_group.hpp"

namespace foveal::engine {

/// Layers whose caches are alike form a group, which plans once for each batch.
struct CacheGroups {
  template <class Group>
  struct List : std::deque<Group> {
    Group& join(const typename Group::Key& key, Placer& placer) {
      const auto found = std::ranges::find(*this, key, &Group::key);
      return found != this->end() ? *found : this->emplace_back(key, placer);
    }
  };

  void prepare(const Forward& forward) {
    record(forward.profile, {"plan"}, [&] {
      for (KvCacheGroup& group : attention) group.prepare(forward, forward.batch->sequences);
      for (MlaCacheGroup& group : mla) group.prepare(forward);
      for (RecentRowsGroup& group : recent) group.prepare(forward);
      for (RecurrentCacheGroup& group : recurrent) group.prepare(forward);
    });
  }

  List<KvCacheGroup> attention;
  List<MlaCacheGroup> mla;
  List<RecentRowsGroup> recent;
  List<RecurrentCacheGroup> recurrent;
  std::map<const void*, Array> pages;  // of the KV cache that each writes
};

}  // namespace foveal::engine
