#include "backends/webgpu/attention.hpp"

#include <cmath>
#include <numbers>

#include "backends/gpu/strided.hpp"
#include "backends/webgpu/copy.hpp"
#include "backends/webgpu/launch.hpp"
#include "backends/webgpu/states.hpp"

namespace foveal::webgpu {
namespace {

using Access = Launch::Access;
using gpu::Dispatch, gpu::Item, gpu::MicrobatchItems;

void append_wide(uint64_t value, std::vector<uint32_t>& table) {
  table.insert(table.end(), {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)});
}

/// As angles.wgsl takes them. Gives where they begin.
int64_t append_frequencies(const RotaryTable& rotary, std::vector<uint32_t>& table) {
  const int64_t first = std::ssize(table);
  for (const double radians : rotary.frequencies) {
    const double turns = radians / (2 * std::numbers::pi);
    append_wide(static_cast<uint64_t>(std::ldexp(turns - std::floor(turns), 64)), table);
  }
  return first;
}

/// Of an array [batch, heads, queries, size].
Tensor part_of(const Rows& rows, int64_t heads, const Microbatch& micro) {
  const Tensor whole = tensor_of(rows, micro.batch.end, heads, micro.queries.end);
  return rows ? slice(slice(whole, 0, micro.batch), 2, micro.queries) : whole;
}

/// If `deterministic`, a row's bits depend on no other row.
gpu::ItemShapes shapes_for(const Plan& plan, bool deterministic) {
  // A workgroup surveys at most 64 tiles of the mask. Wide heads get fewer, since drivers end a
  // shader that runs for long: Mesa's software one after 65,535 turns of its loops.
  const int64_t tiles = std::min<int64_t>(64, 24576 / (plan.key_size() + plan.heads.value_size));
  return {.most_direct_rows = deterministic ? 0 : 16,
          .direct_rows = 4,
          .direct_states = 4,
          .tiled_rows = 32,
          .stretch = tiles * kMaskTileKeys,
          .scratch_bytes = Queue::scratch_bytes(),
          .items_wanted = deterministic ? 0 : gpu::kItemsWanted};
}

class Attention {
 public:
  Attention(const Plan& plan, const Problem& problem, bool deterministic)
      : plan_(plan),
        problem_(problem),
        planner_(plan, shapes_for(plan, deterministic), cut_cache()) {}

  void run(const LoadQueries& load_queries) {
    planner_.for_each_microbatch([&](const Microbatch& micro) { return too_large(micro); },
                                 [&](const Microbatch& micro) {
                                   run_microbatch(micro, load_queries);
                                   queue_.pace(multiplies_of(micro));
                                   queue_.submit_unless_held();
                                 });
  }

 private:
  std::span<const Region> cut_cache() {
    const auto view = [&](const Rows& rows) { return cache_of(plan_, rows); };
    // A key that is rotated whole is all rotary part.
    const bool all_rotary = plan_.rotary && plan_.heads.rope_size == 0;
    keys_ = view(all_rotary ? Rows{} : problem_.k);
    rope_ = view(all_rotary ? problem_.k : problem_.k_rope);
    values_ = view(problem_.v);
    const auto choose = [&](const Region& region) {
      return axis_to_cut(
          region,
          {of_segment(keys_, region), of_segment(rope_, region), of_segment(values_, region)}, 3);
    };
    for_each_part(region_of(values_), choose,
                  [&](const Region& region) { segments_.push_back(region); });
    return segments_;
  }

  static Tensor of_segment(const Tensor& cache, const Region& segment) {
    return cache.data == nullptr ? cache : crop(cache, segment, 3);
  }

  int64_t heads() const { return plan_.heads.query_heads; }
  int64_t rope_column() const { return round_up(plan_.heads.head_size, 4); }
  int64_t query_size() const { return rope_column() + round_up(plan_.heads.rope_size, 4); }
  Tensor mask_of(const Microbatch& micro) const {
    return without_repeats(part_of(problem_.mask, heads(), micro));
  }

  /// What tells which keys to read: the lists, or else the tiles of the mask.
  Tensor guide_of(const Microbatch& micro) const {
    if (plan_.lists)
      return without_repeats(part_of(problem_.key_indices, plan_.heads.kv_heads, micro));
    return part_of(
        problem_.mask_tiles, heads(),
        {micro.batch,
         {micro.queries.begin / kMaskTileQueries, ceil_div(micro.queries.end, kMaskTileQueries)}});
  }

  double multiplies_of(const Microbatch& micro) const {
    return static_cast<double>(heads() * (query_size() + plan_.heads.value_size)) *
           static_cast<double>(planner_.count_scores(micro));
  }

  bool too_large(const Microbatch& micro) const {
    const int64_t floats =
        std::max((micro.tokens() + 1) * query_size(),
                 planner_.count_states(micro) * state_size(plan_.heads.value_size));
    const auto copied_bytes = [](const Tensor& each) {
      return fits(each) ? 0 : gpu::bytes_of(each);
    };
    return std::max({4 * heads() * floats, copied_bytes(mask_of(micro)),
                     copied_bytes(guide_of(micro))}) > Queue::scratch_bytes() ||
           multiplies_of(micro) > Gpu::get().most_multiplies;
  }

  struct MicrobatchArrays {
    Array queries;  // the slopes follow, as one more token
    Array states, mask, guide;
  };

  MicrobatchArrays prepare(const Microbatch& micro) const {
    MicrobatchArrays arrays{
        queue_.scratch(DType::kFloat32, {1, micro.tokens() + 1, heads(), query_size()}),
        queue_.scratch(DType::kFloat32, {1, planner_.count_states(micro), heads(),
                                         state_size(plan_.heads.value_size)}),
        {mask_of(micro)},
        {guide_of(micro)}};
    if (query_size() != plan_.key_size()) queue_.clear(arrays.queries);
    if (problem_.alibi_slopes) {
      Tensor slopes =
          slice(slice(arrays.queries, 1, {micro.tokens(), micro.tokens() + 1}), 3, {0, 1});
      slopes.shape = {1, heads(), 1, 1};
      slopes.strides = {0, 1, 0, 0};
      convert(tensor_of(problem_.alibi_slopes, 1, heads(), 1), slopes);
    }
    for (Array* each : {&arrays.mask, &arrays.guide}) {
      if (fits(*each)) continue;
      const Tensor spread = *each;
      *each = queue_.scratch(spread.dtype, shape_of(spread).sizes);
      convert(spread, *each);
    }
    return arrays;
  }

  void run_microbatch(const Microbatch& micro, const LoadQueries& load_queries) const {
    const MicrobatchItems items = planner_.list(micro);
    const MicrobatchArrays arrays = prepare(micro);

    std::vector<uint32_t> table(plan_.pages.begin(), plan_.pages.end());
    const int64_t frequencies = append_frequencies(plan_.rotary, table);
    const int64_t queries = append_words(std::span(items.queries), table);
    int64_t first_item = std::ssize(table);
    for (const auto& [dispatch, list] : items.dispatches) append_words(std::span(list), table);
    const Binding constants = queue_.constants(table);

    const Tensor packed = slice(arrays.queries, 1, {0, micro.tokens()});
    for (size_t loaded = SIZE_MAX; const auto& [dispatch, list] : items.dispatches) {
      if (std::exchange(loaded, dispatch.pass) != dispatch.pass) {
        load_queries(micro, plan_.passes[dispatch.pass],
                     slice(packed, 3, {0, plan_.heads.head_size}),
                     slice(packed, 3, Range{0, plan_.heads.rope_size}.shift(rope_column())));
      }
      const int64_t earlier_queries = static_cast<int64_t>(dispatch.pass) * micro.tokens();
      loop_for(dispatch, arrays)
          .table(constants)
          .given("frequencies", frequencies)
          .given("queries", queries + earlier_queries * kWords<Query>)
          .given("items", first_item)
          .given("microbatch_query", micro.queries.begin)
          .given("slopes", micro.tokens() * arrays.queries.strides[1])
          .run(std::ssize(list));
      first_item += std::ssize(list) * kWords<Item>;
    }

    const Tensor sinks = tensor_of(problem_.sinks, 1, heads(), 1);
    finish({.states = arrays.states,
            .queries = items.queries,
            .sinks = sinks,
            .scale = problem_.v_scale},
           part_of(problem_.out, heads(), micro), part_of(problem_.lse, heads(), micro));
  }

  Launch loop_for(const Dispatch& dispatch, const MicrobatchArrays& arrays) const {
    const Region& segment = segments_[dispatch.segment];
    Launch launch = dispatch.direct ? Launch("pairs angles attention direct_attention", 64, 16)
                                    : Launch("pairs angles attention tiled_attention", 128, 16);
    if (!dispatch.direct) size_tiles(launch);
    launch.constant("STRIPS", ceil_div(plan_.heads.value_size, 64))
        .flag("ROPE", rope_.data != nullptr)
        .flag("ROTATES", bool{plan_.rotary})
        .flag("INTERLEAVED", plan_.rotary.interleaved)
        .flag("CAPPED", plan_.softcap != 0)
        .flag("ALIBI", bool{problem_.alibi_slopes})
        .flag("MASKED", bool{problem_.mask})
        .flag("LISTED", plan_.lists.has_value())
        .flag("SEGMENTS", segments_.size() > 1)
        .given("segment_origin", {segment[0].begin, segment[1].begin, segment[2].begin, 0})
        .given("segment_shape", {segment[0].size(), segment[1].size(), segment[2].size(), 0})
        .given("page_size", std::min<int64_t>(plan_.page_size, UINT32_MAX))
        .given("group_size", plan_.group_size())
        .given("plain_quads", ceil_div(keys_.shape[3], 4))
        .given_float("scale", plan_.scale * problem_.k_scale)
        .given_float("cap", plan_.softcap)
        .reads("q", arrays.queries)
        .reads("k", of_segment(keys_, segment))
        .reads("rope", of_segment(rope_, segment),
               plan_.rotary ? Access::kElements : Access::kQuads)
        .reads("v", of_segment(values_, segment))
        .reads("mask", arrays.mask, Access::kElements)
        .reads("guide", arrays.guide, Access::kElements)
        .writes("states", arrays.states);
    return launch;
  }

  /// Slices of 8 quads need 19 KB of workgroup memory, or 15 KB where float16 holds the cache.
  void size_tiles(Launch& launch) const {
    const auto in_float16 = [](const Rows& rows) {
      return !rows || rows.dtype == DType::kFloat16 || is_float8(rows.dtype);
    };
    const Gpu& gpu = Gpu::get();
    const bool halves = gpu.has_float16 && !plan_.rotary && in_float16(problem_.k) &&
                        in_float16(problem_.k_rope) && in_float16(problem_.v);
    launch.alias("Staged", halves ? "vec4h" : "vec4f")
        .constant("SLICE", gpu.workgroup_bytes >= (halves ? 17 : 21) << 10 ? 8 : 4);
  }

  Queue& queue_ = Queue::get();
  const Plan& plan_;
  const Problem& problem_;
  Tensor keys_, rope_, values_;  // [page, head, slot, feature]
  std::vector<Region> segments_;
  gpu::ItemPlanner planner_;
};

/// Packed queries [1, tokens, heads, size] as [batch, heads, queries, size].
Tensor heads_first(Tensor packed, const Microbatch& micro) {
  packed.shape = {micro.batch.size(), packed.shape[2], micro.queries.size(), packed.shape[3]};
  packed.strides = {micro.queries.size() * packed.strides[1], packed.strides[2], packed.strides[1],
                    1};
  return packed;
}

void load_rotated(const Plan& plan, const Rows& rows, const Microbatch& micro,
                  const Tensor& packed) {
  const Array unrotated = Queue::get().scratch(DType::kFloat32, shape_of(packed).sizes);
  convert(part_of(rows, plan.heads.query_heads, micro), heads_first(unrotated, micro));
  std::vector<uint32_t> table;
  for (const int64_t position : gpu::rotary_positions(plan, micro)) append_wide(position, table);
  const int64_t frequencies = append_frequencies(plan.rotary, table);
  Launch("pairs angles rotate")
      .flag("INTERLEAVED", plan.rotary.interleaved)
      .table(Queue::get().constants(table))
      .given("frequencies", frequencies)
      .reads("source", unrotated, Access::kElements)
      .writes("out", packed)
      .run_over(packed);
}

}  // namespace

Tensor cache_of(const Plan& plan, const Rows& rows) {
  int64_t pages = 0;
  int64_t slots = 0;
  for (const int64_t page : plan.pages) pages = std::max(pages, page + 1);
  for (const Pass& pass : plan.passes) {
    for (const Request& request : pass.requests) {
      if (!request.keys.empty()) slots = std::max(slots, request.first_slot + request.keys.size());
    }
  }
  return tensor_of(rows, pages, plan.heads.kv_heads, std::min(slots, plan.page_size));
}

void attend(const Plan& plan, const Problem& problem, const LoadQueries& load_queries,
            bool deterministic) {
  Attention(plan, problem, deterministic).run(load_queries);
}

void attend(const Plan& plan, const Problem& problem) {
  const auto load = [&](const Microbatch& micro, const Pass&, const Tensor& plain,
                        const Tensor& rope) {
    const auto load_part = [&](const Rows& rows, const Tensor& packed, bool rotated) {
      if (rotated) return load_rotated(plan, rows, micro, packed);
      convert(part_of(rows, plan.heads.query_heads, micro), heads_first(packed, micro));
    };
    load_part(problem.q, plain, plan.rotary && !problem.q_rope);
    if (problem.q_rope) load_part(problem.q_rope, rope, bool{plan.rotary});
  };
  attend(plan, problem, load, false);
}

}  // namespace foveal::webgpu
