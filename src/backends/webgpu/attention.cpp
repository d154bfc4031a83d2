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
using gpu::Dispatch, gpu::Item, gpu::WaveItems;

/// In one submission: a fraction of a second on a small GPU, whose driver resets it after a few.
constexpr double kMostProducts = 5e10;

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
Tensor part_of(const Rows& rows, int64_t heads, const Wave& wave) {
  const Tensor whole = tensor_of(rows, wave.batch.end, heads, wave.queries.end);
  return rows ? slice(slice(whole, 0, wave.batch), 2, wave.queries) : whole;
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
    planner_.for_each_wave([&](const Wave& wave) { return too_large(wave); },
                           [&](const Wave& wave) {
                             run_wave(wave, load_queries);
                             queue_.submit_unless_held();
                           });
  }

 private:
  std::span<const Box> cut_cache() {
    int64_t pages = 0;
    int64_t slots = 0;
    for (const int64_t page : plan_.pages) pages = std::max(pages, page + 1);
    for (const Pass& pass : plan_.passes) {
      for (const Request& request : pass.requests) {
        if (!request.keys.empty())
          slots = std::max(slots, request.first_slot + request.keys.size());
      }
    }
    const auto view = [&](const Rows& rows) {
      return tensor_of(rows, pages, plan_.heads.kv_heads, std::min(slots, plan_.page_size));
    };
    // A key that is rotated whole is all rotary part.
    const bool all_rotary = plan_.rotary && plan_.heads.rope_size == 0;
    keys_ = view(all_rotary ? Rows{} : problem_.k);
    rope_ = view(all_rotary ? problem_.k : problem_.k_rope);
    values_ = view(problem_.v);
    const auto choose = [&](const Box& box) {
      return axis_to_cut(box, {of_slab(keys_, box), of_slab(rope_, box), of_slab(values_, box)}, 3);
    };
    for_each_part(box_of(values_), choose, [&](const Box& box) { slabs_.push_back(box); });
    return slabs_;
  }

  static Tensor of_slab(const Tensor& cache, const Box& slab) {
    return cache.data == nullptr ? cache : crop(cache, slab, 3);
  }

  int64_t heads() const { return plan_.heads.query_heads; }
  int64_t rope_column() const { return round_up(plan_.heads.head_size, 4); }
  int64_t query_size() const { return rope_column() + round_up(plan_.heads.rope_size, 4); }
  Tensor mask_of(const Wave& wave) const {
    return without_repeats(part_of(problem_.mask, heads(), wave));
  }

  bool too_large(const Wave& wave) const {
    const int64_t floats =
        std::max((wave.tokens() + 1) * query_size(),
                 planner_.count_states(wave) * state_size(plan_.heads.value_size));
    const Tensor mask = mask_of(wave);
    const int64_t mask_bytes = fits(mask) ? 0 : gpu::bytes_of(mask);
    const auto products = static_cast<double>(heads() * (query_size() + plan_.heads.value_size)) *
                          static_cast<double>(planner_.count_scores(wave));
    return std::max(4 * heads() * floats, mask_bytes) > Queue::scratch_bytes() ||
           products > kMostProducts;
  }

  struct WaveArrays {
    Array queries;  // the slopes follow, as one more token
    Array states, mask;
    Tensor tiles;
  };

  WaveArrays prepare(const Wave& wave) const {
    WaveArrays arrays{
        queue_.scratch(DType::kFloat32, {1, wave.tokens() + 1, heads(), query_size()}),
        queue_.scratch(DType::kFloat32, {1, planner_.count_states(wave), heads(),
                                         state_size(plan_.heads.value_size)}),
        {mask_of(wave)},
        part_of(problem_.mask_tiles, heads(),
                {wave.batch,
                 {wave.queries.begin / kMaskTileQueries,
                  ceil_div(wave.queries.end, kMaskTileQueries)}})};
    if (query_size() != plan_.key_size()) queue_.clear(arrays.queries);
    if (problem_.alibi_slopes) {
      Tensor slopes =
          slice(slice(arrays.queries, 1, {wave.tokens(), wave.tokens() + 1}), 3, {0, 1});
      slopes.shape = {1, heads(), 1, 1};
      slopes.strides = {0, 1, 0, 0};
      convert(tensor_of(problem_.alibi_slopes, 1, heads(), 1), slopes);
    }
    if (!fits(arrays.mask)) {
      const Tensor spread = arrays.mask;
      arrays.mask = queue_.scratch(spread.dtype, shape_of(spread).sizes);
      convert(spread, arrays.mask);
    }
    return arrays;
  }

  void run_wave(const Wave& wave, const LoadQueries& load_queries) const {
    const WaveItems items = planner_.list(wave);
    const WaveArrays arrays = prepare(wave);

    std::vector<uint32_t> table(plan_.pages.begin(), plan_.pages.end());
    const int64_t frequencies = append_frequencies(plan_.rotary, table);
    const int64_t queries = append_words(std::span(items.queries), table);
    int64_t first_item = std::ssize(table);
    for (const auto& [dispatch, list] : items.dispatches) append_words(std::span(list), table);
    const Binding constants = queue_.constants(table);

    const Tensor packed = slice(arrays.queries, 1, {0, wave.tokens()});
    for (size_t loaded = SIZE_MAX; const auto& [dispatch, list] : items.dispatches) {
      if (std::exchange(loaded, dispatch.pass) != dispatch.pass) {
        load_queries(wave, plan_.passes[dispatch.pass],
                     slice(packed, 3, {0, plan_.heads.head_size}),
                     slice(packed, 3, Range{0, plan_.heads.rope_size}.shift(rope_column())));
      }
      const int64_t earlier_queries = static_cast<int64_t>(dispatch.pass) * wave.tokens();
      loop_for(dispatch, arrays)
          .table(constants)
          .given("frequencies", frequencies)
          .given("queries", queries + earlier_queries * kWords<Query>)
          .given("items", first_item)
          .given("wave_query", wave.queries.begin)
          .given("slopes", wave.tokens() * arrays.queries.strides[1])
          .run(std::ssize(list));
      first_item += std::ssize(list) * kWords<Item>;
    }

    const Tensor sinks = tensor_of(problem_.sinks, 1, heads(), 1);
    finish({.states = arrays.states,
            .queries = items.queries,
            .sinks = sinks,
            .scale = problem_.v_scale},
           part_of(problem_.out, heads(), wave), part_of(problem_.lse, heads(), wave));
  }

  Launch loop_for(const Dispatch& dispatch, const WaveArrays& arrays) const {
    const Box& slab = slabs_[dispatch.slab];
    Launch launch = dispatch.direct ? Launch("pairs angles attention direct_products", 64, 16)
                                    : Launch("pairs angles attention tiled_products", 128, 16);
    if (!dispatch.direct) size_tiles(launch);
    launch.constant("STRIPS", ceil_div(plan_.heads.value_size, 64))
        .flag("ROPE", rope_.data != nullptr)
        .flag("ROTATES", bool{plan_.rotary})
        .flag("INTERLEAVED", plan_.rotary.interleaved)
        .flag("CAPPED", plan_.softcap != 0)
        .flag("ALIBI", bool{problem_.alibi_slopes})
        .flag("MASKED", bool{problem_.mask})
        .flag("SLABS", slabs_.size() > 1)
        .given("slab_origin", {slab[0].begin, slab[1].begin, slab[2].begin, 0})
        .given("slab_shape", {slab[0].size(), slab[1].size(), slab[2].size(), 0})
        .given("page_size", std::min<int64_t>(plan_.page_size, UINT32_MAX))
        .given("group_size", plan_.group_size())
        .given("plain_quads", ceil_div(keys_.shape[3], 4))
        .given_float("scale", plan_.scale * problem_.k_scale)
        .given_float("cap", plan_.softcap)
        .reads("q", arrays.queries)
        .reads("k", of_slab(keys_, slab))
        .reads("rope", of_slab(rope_, slab), plan_.rotary ? Access::kElements : Access::kQuads)
        .reads("v", of_slab(values_, slab))
        .reads("mask", arrays.mask, Access::kElements)
        .reads("tiles", arrays.tiles, Access::kElements)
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
  std::vector<Box> slabs_;
  gpu::ItemPlanner planner_;
};

/// Packed queries [1, tokens, heads, size] as [batch, heads, queries, size].
Tensor heads_first(Tensor packed, const Wave& wave) {
  packed.shape = {wave.batch.size(), packed.shape[2], wave.queries.size(), packed.shape[3]};
  packed.strides = {wave.queries.size() * packed.strides[1], packed.strides[2], packed.strides[1],
                    1};
  return packed;
}

void load_rotated(const Plan& plan, const Rows& rows, const Wave& wave, const Tensor& packed) {
  const Array unrotated = Queue::get().scratch(DType::kFloat32, shape_of(packed).sizes);
  convert(part_of(rows, plan.heads.query_heads, wave), heads_first(unrotated, wave));
  std::vector<uint32_t> table;
  for (const int64_t position : gpu::rotary_positions(plan, wave)) append_wide(position, table);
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

void attend(const Plan& plan, const Problem& problem, const LoadQueries& load_queries,
            bool deterministic) {
  Attention(plan, problem, deterministic).run(load_queries);
}

void attend(const Plan& plan, const Problem& problem) {
  const auto load = [&](const Wave& wave, const Pass&, const Tensor& plain, const Tensor& rope) {
    const auto load_part = [&](const Rows& rows, const Tensor& packed, bool rotated) {
      if (rotated) return load_rotated(plan, rows, wave, packed);
      convert(part_of(rows, plan.heads.query_heads, wave), heads_first(packed, wave));
    };
    load_part(problem.q, plain, plan.rotary && !problem.q_rope);
    if (problem.q_rope) load_part(problem.q_rope, rope, bool{plan.rotary});
  };
  attend(plan, problem, load, false);
}

}  // namespace foveal::webgpu
