#include "runtime/mla_cache_group.hpp"

#include <numeric>

#include "attention/planner.hpp"

namespace foveal::engine {

constexpr int64_t kLeastExpanded = 64;  // queries; fewer would make many small ops
static_assert(kLeastExpanded <= kPageSize, "the dry run's prompt must be expanded");

MlaCacheGroup::MlaCacheGroup(const Key& key, Placer& placer)
    : key(key), latents(key.absorbed, placer), expanded{{key.expanded, placer.placement.kv_dtype}} {
  const int64_t longest = placer.memory && !key.absorbed.in_rows
                              ? std::min(placer.memory->context, latents.ring.size)
                              : 1;
  expanded.pages = placer.reserve(
      DType::kUint8, {ceil_div(longest, kPageSize), placer.placement.backend.page_bytes(expanded)});
  counting = placer.allocate(DType::kInt64, {longest});
  slots_ = placer.allocate(DType::kInt64, {Batch::kMaxTokens / kLeastExpanded * longest});
}

const KvCache& MlaCacheGroup::cache_of(const Block* owner, Placer& placer) {
  if (!key.absorbed.in_rows)
    placer.footprint.pools[latents.pool].prompt_key_operations -= operations_saved();
  return latents.cache_of(owner, placer);
}

int64_t MlaCacheGroup::operations_saved() const {
  const Heads& heads = key.absorbed.heads;
  return heads.query_heads * (key_operations(heads) - key_operations(key.expanded));
}

bool MlaCacheGroup::expands(const Forward& forward, Range indices) const {
  if (forward.placement.deterministic || key.absorbed.in_rows) return false;
  if (indices.size() < kLeastExpanded || indices.end > latents.ring.size - latents.ring.keep) {
    return false;
  }
  const Heads& heads = key.absorbed.heads;
  const auto queries = static_cast<double>(indices.size());
  const auto earlier = static_cast<double>(indices.begin);
  const auto expanding = static_cast<double>(2 * heads.query_heads * heads.head_size *
                                             (key.expanded.head_size + key.expanded.value_size));
  // A new token goes through the same weights in either form.
  return queries * (earlier + queries / 2) * static_cast<double>(operations_saved()) >
         earlier * expanding;
}

void MlaCacheGroup::prepare(const Forward& forward) {
  const std::span sequences = forward.batch->sequences;
  size_t absorbed = sequences.size();
  while (absorbed > 0 && expands(forward, sequences[absorbed - 1].indices())) --absorbed;
  absorbed_rows = absorbed > 0 ? sequences[absorbed - 1].rows.end : 0;
  latents.prepare(forward, sequences.first(absorbed));
  expansions.clear();
  for (int64_t first_slot = 0; const Batch::Sequence& sequence : sequences.subspan(absorbed)) {
    plan_expansion(forward, sequence, first_slot);
    first_slot += sequence.indices().end;
  }
}

void MlaCacheGroup::plan_expansion(const Forward& forward, const Batch::Sequence& sequence,
                                   int64_t first_slot) {
  const int64_t keys = sequence.indices().end;
  const int64_t queries = sequence.rows.size();
  if (!forward.dry) {
    forward.placement.backend.commit(expanded.pages,
                                     ceil_div(keys, kPageSize) * expanded.pages.shape[1]);
  }
  indices_.resize(keys);
  std::iota(indices_.begin(), indices_.end(), 0);
  forward.upload(indices_, counting);

  auto& [rows, slots, plan] = expansions.emplace_back();
  rows = sequence.rows;
  latents.start_plan(plan, key.expanded, 1);
  plan.positions.assign(indices_.end() - queries, indices_.end());
  plan.pages.assign(indices_.begin(), indices_.begin() + ceil_div(keys, kPageSize));
  plan.passes[0].requests.push_back({.queries = queries, .keys = {0, keys}});
  divide_work(plan, forward.placement.backend.tiling(expanded), {}, false);

  for (int64_t& index : indices_) index = sequence.pages[latents.pool].slot(index);
  slots = forward.upload(indices_, slice(slots_, 0, {first_slot, first_slot + keys}));
}

}  // namespace foveal::engine
