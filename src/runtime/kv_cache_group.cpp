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
      rotations(placer.allocate(DType::kFloat32,
                                {2 * Batch::kMaxTokens, 2 * std::ssize(key.rope.frequencies)})),
      query_rotations(
          key.rope.query_growth == 0
              ? rotations
              : placer.allocate(DType::kFloat32, {rotations.shape[0], rotations.shape[1]})),
      shape_{key.heads, placer.placement.kv_dtype, key.latent},
      all_slots_(placer.allocate(DType::kInt64, {Batch::kMaxTokens})) {}

const KvCache& KvCacheGroup::cache_of(const Block* owner, Placer& placer) {
  const auto [found, is_new] = caches_.try_emplace(owner, KvCache{shape_});
  if (!is_new) return found->second;
  Array& pages = placer.groups.pages[owner];  // which a draft head's layers share with the model's
  if (!pages) {
    const int64_t bytes = placer.placement.backend.page_bytes(shape_);
    pages = placer.allocate_pages(pool, DType::kUint8, {placer.pages(pool), bytes});
    const int64_t operations = key.heads.query_heads * key_operations(key.heads);
    placer.footprint.pools[pool].key_operations += operations;
    placer.footprint.pools[pool].prompt_key_operations += operations;
  }
  found->second.pages = pages;
  return found->second;
}

void KvCacheGroup::store(const Forward& forward, const HeadParts& keys, const Tensor& values,
                         const KvCache& cache) const {
  const int64_t first_branch = forward.batch->first_branch_row();
  const Range branches{first_branch, forward.batch->size()};
  const auto store_rows = [&](Range rows) {
    const auto own = [&](const Tensor& all) { return all.rank == 0 ? all : slice(all, 0, rows); };
    const Tensor table = own(rotations);
    HeadParts parts = keys;
    for (HeadPart& part : parts) {
      part.x = own(part.x);
      if (part.rotations) part.rotations = &table;
    }
    forward.store(parts, own(values), own(slots_), cache);
  };
  store_rows({0, first_branch});
  if (branches.empty()) return;
  forward.fork_pages(pool, cache.pages);
  store_rows(branches);
}

void KvCacheGroup::prepare(const Forward& forward, std::span<const Batch::Sequence> planned) {
  // Chunks of keys are of one size for any number of queries, which keeps the bits the same.
  constexpr Schedule kSchedule{.chunk_size = 8 * kPageSize};
  place_tokens(forward);
  start_plan(plan, key.heads, ring.keep > 0 ? 2 : 1);
  plan.right = forward.mask ? Batch::kMaxTokens : 0;  // the mask then says what a token sees
  plan.positions.resize(forward.batch->size() * plan.passes.size());
  for (const Batch::Sequence& sequence : planned) add_requests(forward, sequence);
  divide_work(plan, forward.placement.backend.tiling(shape_), kSchedule, false);
}

void KvCacheGroup::start_plan(Plan& other, const Heads& heads, size_t passes) const {
  other.heads = heads;
  other.scale = key.scale;
  other.softcap = key.softcap;
  other.left = recent_keys() - 1;
  other.page_size = kPageSize;
  other.most_task_heads = other.most_task_states = 0;
  other.positions.clear();
  other.pages.clear();
  other.passes.resize(passes);
  for (Pass& pass : other.passes) pass.requests.clear();
}

void KvCacheGroup::upload_rotations(const Forward& forward, bool scaled, const Array& out) {
  table_.clear();
  for (int pass = 0; pass < (ring.keep > 0 ? 2 : 1); ++pass) {
    for (const Batch::Token& token : forward.batch->tokens) {
      const int64_t place = place_in_ring(token.position);
      key.rope.append(pass == 0 ? token.position : place, table_,
                      scaled ? key.rope.query_scale(place) : 1);
    }
  }
  forward.upload(table_, out);
}

void KvCacheGroup::place_tokens(const Forward& forward) {
  upload_rotations(forward, false, rotations);
  if (key.rope.query_growth != 0) upload_rotations(forward, true, query_rotations);

  indices_.clear();
  for (const Batch::Sequence& sequence : forward.batch->sequences) {
    for (int64_t index = sequence.cached; index < sequence.indices().end; ++index) {
      indices_.push_back(sequence.pages[pool].slot(index));
    }
  }
  slots_ = forward.upload(indices_, all_slots_);
}

void KvCacheGroup::add_requests(const Forward& forward, const Batch::Sequence& sequence) {
  const Batch& batch = *forward.batch;
  const Range rows = sequence.rows;
  const auto add = [&](Pass& pass, int64_t first_token, Range keys, int64_t reach) {
    if (keys.empty()) keys = {};
    const Range pages{keys.begin / kPageSize, ceil_div(keys.end, kPageSize)};
    pass.requests.push_back(
        {.first_query = rows.begin,
         .queries = rows.size(),
         .first_token = first_token,
         .keys = keys,
         .first_page = std::ssize(plan.pages) - pages.begin,
         .first_slot = keys.begin,
         .reach = reach,
         .first_masked_key = forward.mask ? BatchMask::first_key(sequence) : 0});
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      plan.pages.push_back(sequence.pages[pool][page]);
    }
  };
  const Range own = sequence.indices();
  const int64_t end = key.sees_itself ? own.end : own.begin;
  add(plan.passes.back(), rows.begin,
      {std::max({ring.keep, own.begin - plan.left, key.first_key}), end}, 0);
  if (ring.keep > 0) {
    add(plan.passes.front(), batch.size() + rows.begin, {key.first_key, std::min(ring.keep, end)},
        key.window - recent_keys());
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t index = plan.positions[row] = own.begin + row - rows.begin;
    if (ring.keep > 0) plan.positions[batch.size() + row] = place_in_ring(index);
  }
}

}  // namespace foveal::engine
