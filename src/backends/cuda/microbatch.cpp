#include "backends/cuda/microbatch.hpp"

#include <algorithm>
#include <bit>
#include <numbers>

namespace foveal::cuda {
namespace {

constexpr int64_t kScratchBytes = 256 << 20;
constexpr int64_t kWidestHead = 256;  // whose sums a warp's registers hold

Split direct_split(const Plan& plan) {
  return plan.heads.value_size > kWidestHead ? Split::kValues : Split::kKeys;
}

gpu::ItemShapes shapes_for(const Plan& plan, DType element, bool deterministic) {
  const bool wide = std::max(plan.key_size(), plan.heads.value_size) > kWidestHead;
  return {.most_direct_rows = wide || element == DType::kFloat32 ? INT64_MAX
                              : deterministic                    ? 0
                                                                 : 16,
          .direct_rows = 16,
          .direct_states = direct_split(plan) == Split::kKeys ? kWarps : 1,
          .tiled_rows = 16 * kWarps,
          .stretch = int64_t{1} << 31,
          .scratch_bytes = kScratchBytes,
          .items_wanted = deterministic ? 0 : gpu::kItemsWanted};
}

gpu::Region whole_cache(const Plan& plan) { return {Range{}, Range{0, plan.heads.kv_heads}}; }
int64_t row_bytes(const Plan& plan) { return 4 * gpu::state_size(plan.heads.value_size); }

}  // namespace

std::vector<Microbatch> Microbatch::divide(const Plan& plan, DType element, bool deterministic) {
  const gpu::Region cache = whole_cache(plan);
  const gpu::ItemPlanner planner(plan, shapes_for(plan, element, deterministic), {&cache, 1});
  const auto bytes_of = [&](const gpu::Microbatch& tokens) {
    return planner.count_states(tokens) * plan.heads.query_heads * row_bytes(plan);
  };
  std::vector<Microbatch> microbatches;
  const auto add = [&](const gpu::Microbatch& tokens) {
    gpu::MicrobatchItems items = planner.list(tokens);
    for (auto& [dispatch, list] : items.dispatches) {
      const auto step = static_cast<int64_t>(std::bit_floor(list.size() / 4 | 1));
      list.resize(round_up(std::ssize(list), step));
    }
    microbatches.push_back({plan, tokens, items, bytes_of(tokens)});
  };
  planner.for_each_microbatch(
      [&](const gpu::Microbatch& tokens) { return bytes_of(tokens) > kScratchBytes; }, add);
  return microbatches;
}

Microbatch Microbatch::padded(const Plan& plan) {
  const gpu::Region cache = whole_cache(plan);
  const gpu::Microbatch tokens{{0, 1}, {0, std::ssize(plan.positions)}};
  for (gpu::ItemShapes shapes = shapes_for(plan, DType::kFloat32, false);;
       shapes.items_wanted /= 2) {
    gpu::MicrobatchItems items = gpu::ItemPlanner(plan, shapes, {&cache, 1}).list(tokens);
    int64_t needed = 0;
    for (size_t pass = 0; pass < plan.passes.size(); ++pass) {
      std::vector<gpu::Item>& list = items.dispatches[{.pass = pass, .direct = true}];
      needed = std::max(needed, std::ssize(list));
      list.resize(plan.padded_items);
    }
    if (needed <= plan.padded_items) {
      const int64_t rows = plan.padded_items * shapes.direct_rows * shapes.direct_states;
      return {plan, tokens, items, std::ssize(plan.passes) * rows * row_bytes(plan)};
    }
    require(shapes.items_wanted > 0, "padded_items is ", plan.padded_items,
            ", but on CUDA this batch needs at least ", needed);
  }
}

Microbatch::Microbatch(const Plan& plan, const gpu::Microbatch& tokens,
                       const gpu::MicrobatchItems& items, int64_t state_bytes)
    : plan_(&plan), tokens_(tokens), state_bytes_(state_bytes) {
  for (const int64_t page : plan.pages) {
    require(page <= UINT32_MAX, "a page's index is ", page, ", but on CUDA must be below 2^32");
  }
  std::vector<double> turns = plan.rotary.frequencies;
  for (double& each : turns) each /= 2 * std::numbers::pi;
  queries_ = table_.add(items.queries);
  turns_ = table_.add(turns);
  positions_ = table_.add(gpu::rotary_positions(plan, tokens));
  const auto tiles_in_pages = [&](const gpu::Item& item) {
    const auto page_of = [&](uint32_t key) { return (key + item.slot_shift) / plan.page_size; };
    return item.rows == 0 || page_of(item.begin) == page_of(item.end - 1) ||
           (plan.page_size | item.slot_shift) % kTile == 0;
  };
  for (const auto& [kind, list] : items.dispatches) {
    dispatches_.push_back(
        {kind, table_.add(list), std::ssize(list), std::ranges::all_of(list, tiles_in_pages)});
  }
  // Last, so that more of them move nothing.
  pages_ = table_.add(std::vector<uint32_t>(plan.pages.begin(), plan.pages.end()));
}

Launches Microbatch::launches(const Problem& problem, DType element, const void* table,
                              void* states) const {
  const Plan& plan = *plan_;
  const auto own = [&](const Rows& rows) {
    return view_of(rows, tokens_.batch.begin, tokens_.queries.begin);
  };
  AttentionArguments common{
      .pages = pages_.in(table),
      .turns = plan.rotary ? turns_.in(table) : nullptr,
      .rotary_positions = positions_.in(table),
      .q = own(problem.q),
      .q_rope = own(problem.q_rope),
      .k = view_of(problem.k),
      .k_rope = view_of(problem.k_rope),
      .v = view_of(problem.v),
      .mask = own(problem.mask),
      .tiles = view_of(problem.mask_tiles, tokens_.batch.begin, tokens_.queries.begin / 16),
      .slopes = view_of(problem.alibi_slopes),
      .lists = own(problem.key_indices),
      .states = static_cast<float*>(states),
      .microbatch_query = tokens_.queries.begin,
      .page_size = static_cast<uint32_t>(std::min<int64_t>(plan.page_size, UINT32_MAX)),
      .query_heads = static_cast<int>(plan.heads.query_heads),
      .group_size = static_cast<int>(plan.group_size()),
      .state_size = static_cast<int>(gpu::state_size(plan.heads.value_size)),
      .scale = static_cast<float>(plan.scale * problem.k_scale),
      .cap = plan.softcap,
      .element = element,
      .interleaved = plan.rotary.interleaved};
  if (plan.rotary && !problem.k_rope) {
    std::swap(common.q, common.q_rope);
    std::swap(common.k, common.k_rope);
  }
  Launches all{.finish = {.queries = queries_.in(table),
                          .states = common.states,
                          .sinks = view_of(problem.sinks),
                          .out = own(problem.out),
                          .lse = own(problem.lse),
                          .tokens = tokens_.tokens(),
                          .microbatch_queries = tokens_.queries.size(),
                          .passes = static_cast<int>(plan.passes.size()),
                          .query_heads = common.query_heads,
                          .state_size = common.state_size,
                          .scale = static_cast<float>(problem.v_scale)}};
  for (const Dispatch& dispatch : dispatches_) {
    AttentionArguments& each = all.attention.emplace_back(common);
    each.items = dispatch.items.in(table);
    each.item_count = dispatch.count;
    each.has_regular_tiles = !dispatch.kind.direct && dispatch.tiles_in_pages && each.k.aligned &&
                             each.v.aligned && std::ranges::equal(each.k.strides, each.v.strides);
    each.pass = static_cast<int64_t>(dispatch.kind.pass);
    each.queries = queries_.in(table) + each.pass * tokens_.tokens();
    each.split = dispatch.kind.direct ? direct_split(plan) : Split::kRows;
  }
  return all;
}

}  // namespace foveal::cuda
