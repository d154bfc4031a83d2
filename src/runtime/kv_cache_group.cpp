// With a ring, each key is rotated once, at its true position. The distance from a query to a
// recent key is the same there as within the ring. The kept tokens are an earlier pass, for which
// the query is rotated to its place in the ring instead.
#include "runtime/kv_cache_group.hpp"

#include "attention/planner.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {

KvCacheGroup::KvCacheGroup(const Key& key, Placer& placer)
    : key(key),
      ring(placer.placement.ring),
      pool(placer.pool({.window = recent_keys(), .keep = ring.keep})),
      rotations(allocate_rotations(placer)),
      query_rotations(key.rope.query_growth == 0 && key.ratio == 1 ? rotations
                                                                   : allocate_rotations(placer)),
      shape_{key.heads, key.dtype.value_or(placer.placement.kv_dtype), key.latent, key.in_rows,
             ceil_div(kPageSize, key.ratio)},
      all_slots_(placer.allocate(DType::kInt64, {placer.placement.max_tokens})) {
  require(!key.in_rows || ring.size == kMaxPosition, "ring does not work with sparse attention");
  if (key.rotated_values) output_rotations = allocate_rotations(placer);
  if (key.listed > 0) lists = placer.allocate(DType::kInt32, {Batch::kMaxTokens, key.listed});
}

Array KvCacheGroup::allocate_rotations(Placer& placer) const {
  return placer.allocate(DType::kFloat32, {2 * placer.placement.max_tokens, key.rope.size()});
}

const KvCache& KvCacheGroup::cache_of(const void* owner, Placer& placer) {
  if (!placer.placement.keeps_keys) owner = this;
  const auto [found, is_new] = caches_.try_emplace(owner, KvCache{shape_});
  if (!is_new) return found->second;
  Array& pages = placer.groups.pages[owner];  // which a draft head's layers share with the model's
  if (!pages) {
    const int64_t bytes = placer.placement.backend.page_bytes(shape_);
    pages = placer.allocate_pages(pool, DType::kUint8, {placer.pages(pool), bytes});
    int64_t operations = key.heads.query_heads * key_operations(key.heads);
    placer.footprint.layer_operations += operations * key.listed;
    operations = key.listed > 0 ? 0 : operations / key.ratio;
    placer.footprint.pools[pool].key_operations += operations;
    placer.footprint.pools[pool].prompt_key_operations += operations;
  }
  found->second.pages = pages;
  return found->second;
}

void KvCacheGroup::resize(int64_t pages, ModelBackend& backend) {
  for (auto& [owner, cache] : caches_) {
    if (cache.pages.shape[0] == pages) continue;
    cache.pages = backend.allocate(DType::kUint8, {pages, cache.pages.shape[1]});
  }
}

void KvCacheGroup::store(const Forward& forward, const HeadParts& keys, const Tensor& values,
                         const KvCache& cache) const {
  const auto store_rows = [&](Range rows) {
    if (rows.empty()) return;
    const auto own = [&](const Tensor& all) { return all.rank == 0 ? all : slice(all, 0, rows); };
    const Tensor table = own(rotations);
    HeadParts parts = keys;
    for (HeadPart& part : parts) {
      part.x = own(part.x);
      if (part.rotations) part.rotations = &table;
    }
    forward.store(parts, own(values), own(slots_), cache);
  };
  store_rows({0, trunk_keys_});
  forward.fork_pages(pool, cache.pages);
  store_rows({trunk_keys_, slots_.shape[0]});
}

void KvCacheGroup::prepare(const Forward& forward, std::span<const Batch::Sequence> planned) {
  // Chunks of keys are of one size for any number of queries, which keeps the bits the same.
  constexpr Schedule kSchedule{.chunk_size = 8 * kPageSize};
  place_tokens(forward);
  start_plan(plan, key.heads, ring.keep > 0 ? 2 : 1);
  plan.right = key.bidirectional ? plan.left : 0;
  plan.positions.resize(forward.batch->size() * plan.passes.size());
  for (const Batch::Sequence& sequence : planned) add_requests(forward, sequence);
  plan.page_size = shape_.page_size;
  plan.queries_apart = key.in_rows;
  if (key.listed > 0) {  // an indexer lists keys in order, so only padding follows these
    int64_t longest = 0;
    for (const Batch::Sequence& sequence : planned)
      longest = std::max(longest, sequence.indices().end);
    plan.lists = {std::min(key.listed, round_up(longest, 8 * kPageSize))};
  }
  divide_work(plan, forward.placement.backend.tiling(shape_), kSchedule, key.in_rows);
}

void KvCacheGroup::start_plan(Plan& other, const Heads& heads, size_t passes) const {
  other.heads = heads;
  other.scale = key.scale;
  other.softcap = key.softcap;
  other.left = recent_keys() - 1;
  other.page_size = kPageSize;
  other.positions.clear();
  other.pages.clear();
  other.passes.resize(passes);
  for (Pass& pass : other.passes) pass.requests.clear();
}

/// A key that stands for several tokens has the position of the first.
void KvCacheGroup::upload_rotations(const Forward& forward, const Array& out) {
  const bool of_keys = &out == &rotations;
  const bool scaled = !of_keys && key.rope.query_growth != 0;
  table_.clear();
  for (int pass = 0; pass < (ring.keep > 0 ? 2 : 1); ++pass) {
    for (const Batch::Sequence& sequence : forward.batch->sequences) {
      for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row) {
        if (of_keys && !ends_key(sequence.cached + row - sequence.rows.begin)) continue;
        const Batch::Token& token = forward.batch->tokens[row];
        const int64_t position = token.position - (of_keys ? key.ratio - 1 : 0);
        const int64_t place = place_in_ring(position);
        const int64_t own = &out == &output_rotations ? -position : pass == 0 ? position : place;
        key.rope.append({own, own + token.row, own + token.column}, table_,
                        scaled ? key.rope.query_scale(place) : 1);
      }
    }
  }
  forward.upload(table_, out);
}

void KvCacheGroup::place_tokens(const Forward& forward) {
  upload_rotations(forward, rotations);
  if (query_rotations.memory != rotations.memory) upload_rotations(forward, query_rotations);
  if (output_rotations) upload_rotations(forward, output_rotations);

  indices_.clear();
  for (const Batch::Sequence& sequence : forward.batch->sequences) {
    for (int64_t own = sequence.cached / key.ratio; own < sequence.indices().end / key.ratio;
         ++own) {
      indices_.push_back(sequence.pages[pool][page_of(own)] * shape_.page_size +
                         own % shape_.page_size);
    }
    if (sequence.trunk < 0) trunk_keys_ = std::ssize(indices_);
  }
  slots_ = forward.upload(indices_, all_slots_);
}

/// Each run of rows that is causal, or in one span, is a request.
void KvCacheGroup::add_requests(const Forward& forward, const Batch::Sequence& sequence) {
  const auto span_end = [&](int64_t row) {
    return key.sees_spans ? forward.batch->tokens[row].span_end : 0;
  };
  for (Range rows{0, sequence.rows.begin}; rows.end < sequence.rows.end;) {
    rows = {rows.end, rows.end + 1};
    while (rows.end < sequence.rows.end && span_end(rows.end) == span_end(rows.begin)) ++rows.end;
    add_request(forward, sequence, rows, span_end(rows.begin));
  }
}

/// The queries of a span are planned as if they came so much later that they see all of it, and
/// reach as much further back. So a window still holds, and no backend needs a mask.
void KvCacheGroup::add_request(const Forward& forward, const Batch::Sequence& sequence, Range rows,
                               int64_t span_end) {
  const Batch& batch = *forward.batch;
  const Range own = rows.shift(sequence.cached - sequence.rows.begin);
  const int64_t ahead = std::max<int64_t>(span_end - own.begin, 0);
  const auto add = [&](Pass& pass, int64_t first_token, Range keys, int64_t reach) {
    if (keys.empty()) keys = {};
    const Range pages{keys.begin / shape_.page_size, ceil_div(keys.end, shape_.page_size)};
    pass.requests.push_back({.first_query = rows.begin,
                             .queries = rows.size(),
                             .first_token = first_token,
                             .keys = keys,
                             .first_page = std::ssize(plan.pages) - pages.begin,
                             .first_slot = keys.begin,
                             .reach = reach + ahead});
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      plan.pages.push_back(sequence.pages[pool][page_of(page * shape_.page_size)]);
    }
  };
  const int64_t end = std::max(key.sees_itself ? own.end : own.begin, span_end) / key.ratio;
  add(plan.passes.back(), rows.begin,
      {std::max({ring.keep, own.begin - plan.left, key.first_key}), end}, 0);
  if (ring.keep > 0) {
    add(plan.passes.front(), batch.size() + rows.begin, {key.first_key, std::min(ring.keep, end)},
        key.window - recent_keys());
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t index = own.begin + row - rows.begin;
    plan.positions[row] = (index + 1) / key.ratio - 1 + ahead;
    if (ring.keep > 0) plan.positions[batch.size() + row] = place_in_ring(index) + ahead;
  }
}

}  // namespace foveal::engine
