#include "backends/cuda/waves.hpp"

#include <numbers>

#include "backends/cuda/arguments.hpp"
#include "backends/gpu/item_planner.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kScratchBytes = 256 << 20;
constexpr int64_t kWidestHead = 256;  // whose sums a warp's registers hold

/// A 16-bit type must hold the inputs exactly, and round weights no more than the output is
/// rounded.
DType element_for(const Plan& plan, const Problem& problem) {
  const auto holds = [&](DType element) {
    return std::ranges::all_of(
        std::array{&problem.q, &problem.k, &problem.v, &problem.q_rope, &problem.k_rope},
        [&](const Rows* rows) {
          return !*rows || rows->dtype == element || is_float8(rows->dtype);
        });
  };
  if (plan.rotary || problem.out.dtype == DType::kFloat32) return DType::kFloat32;
  if (holds(problem.out.dtype)) return problem.out.dtype;
  return holds(DType::kFloat16) ? DType::kFloat16 : DType::kFloat32;
}

class Waves {
 public:
  Waves(const Plan& plan, const Problem& problem, void* stream)
      : plan_(plan), problem_(problem), stream_(stream) {}

  void run() const {
    planner_.for_each_wave([&](const gpu::Wave& wave) { return state_bytes(wave) > kScratchBytes; },
                           [&](const gpu::Wave& wave) { run_wave(wave); });
  }

 private:
  gpu::ItemShapes shapes() const {
    const bool wide = std::max(plan_.key_size(), plan_.heads.value_size) > kWidestHead;
    return {.most_direct_rows = wide || element_ == DType::kFloat32 ? INT64_MAX : 16,
            .direct_rows = 16,
            .direct_states = direct_split_ == Split::kKeys ? kWarps : 1,
            .tiled_rows = 16 * kWarps,
            .stretch = int64_t{1} << 31,
            .scratch_bytes = kScratchBytes};
  }

  int state_size() const { return static_cast<int>(gpu::state_size(plan_.heads.value_size)); }
  int query_heads() const { return static_cast<int>(plan_.heads.query_heads); }
  int64_t state_bytes(const gpu::Wave& wave) const {
    return 4 * planner_.count_states(wave) * query_heads() * state_size();
  }

  AttentionArguments arguments_for(const gpu::Wave& wave) const {
    const auto own = [&](const Rows& rows) {
      return view_of(rows, wave.batch.begin, wave.queries.begin);
    };
    AttentionArguments arguments{
        .q = own(problem_.q),
        .q_rope = own(problem_.q_rope),
        .k = view_of(problem_.k),
        .k_rope = view_of(problem_.k_rope),
        .v = view_of(problem_.v),
        .mask = own(problem_.mask),
        .tiles = view_of(problem_.mask_tiles, wave.batch.begin, wave.queries.begin / 16),
        .slopes = view_of(problem_.alibi_slopes),
        .wave_query = wave.queries.begin,
        .page_size = static_cast<uint32_t>(std::min<int64_t>(plan_.page_size, UINT32_MAX)),
        .query_heads = query_heads(),
        .group_size = static_cast<int>(plan_.group_size()),
        .state_size = state_size(),
        .scale = static_cast<float>(plan_.scale * problem_.k_scale),
        .cap = plan_.softcap,
        .interleaved = plan_.rotary.interleaved};
    if (plan_.rotary && !problem_.k_rope) {
      std::swap(arguments.q, arguments.q_rope);
      std::swap(arguments.k, arguments.k_rope);
    }
    return arguments;
  }

  void run_wave(const gpu::Wave& wave) const {
    const gpu::WaveItems items = planner_.list(wave);
    std::vector<double> turns = plan_.rotary.frequencies;
    for (double& each : turns) each /= 2 * std::numbers::pi;
    Table table;
    const auto pages = table.add(std::vector<uint32_t>(plan_.pages.begin(), plan_.pages.end()));
    const auto queries = table.add(items.queries);
    const auto frequencies = table.add(turns);
    const auto positions = table.add(gpu::rotary_positions(plan_, wave));
    std::vector<Table::Place<gpu::Item>> lists;
    lists.reserve(items.dispatches.size());
    for (const auto& [dispatch, list] : items.dispatches) lists.push_back(table.add(list));
    table.send(stream_);

    const std::shared_ptr<void> states = borrow(state_bytes(wave), stream_);
    AttentionArguments arguments = arguments_for(wave);
    arguments.pages = table[pages];
    arguments.turns = plan_.rotary ? table[frequencies] : nullptr;
    arguments.rotary_positions = table[positions];
    arguments.states = static_cast<float*>(states.get());
    for (size_t index = 0; const auto& [dispatch, list] : items.dispatches) {
      arguments.items = table[lists[index++]];
      arguments.queries = table[queries] + dispatch.pass * wave.tokens();
      run_attention(element_, dispatch.direct ? direct_split_ : Split::kRows, arguments,
                    std::ssize(list), stream_);
    }
    run_finish({.queries = table[queries],
                .states = arguments.states,
                .sinks = view_of(problem_.sinks),
                .out = view_of(problem_.out, wave.batch.begin, wave.queries.begin),
                .lse = view_of(problem_.lse, wave.batch.begin, wave.queries.begin),
                .tokens = wave.tokens(),
                .wave_queries = wave.queries.size(),
                .passes = static_cast<int>(plan_.passes.size()),
                .query_heads = query_heads(),
                .state_size = state_size(),
                .scale = static_cast<float>(problem_.v_scale)},
               stream_);
  }

  const Plan& plan_;
  const Problem& problem_;
  void* stream_;
  const DType element_ = element_for(plan_, problem_);
  const Split direct_split_ = plan_.heads.value_size > kWidestHead ? Split::kValues : Split::kKeys;
  const gpu::Box whole_cache_{Range{}, Range{0, plan_.heads.kv_heads}};
  const gpu::ItemPlanner planner_{plan_, shapes(), {&whole_cache_, 1}};
};

}  // namespace

void attend(const Plan& plan, const Problem& problem, void* stream) {
  for (const int64_t page : plan.pages) {
    require(page <= UINT32_MAX, "a page's index is ", page, ", but on CUDA must be below 2^32");
  }
  Waves(plan, problem, stream).run();
}

}  // namespace foveal::cuda
