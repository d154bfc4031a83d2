// The attention loop: chunks, then tiles, then heads, then groups of rows.
#include <utility>

#include "backends/cpu/attention/direct_products.hpp"
#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/packed_products.hpp"
#include "backends/cpu/attention/scores.hpp"
#include "backends/cpu/attention/states.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

void conclude(const AttentionRun& run, const Softmax& softmax, const Request& request,
              int64_t query, int64_t head, float* state) {
  state = join_passes(run, softmax, request, query, head, state);
  if (state) softmax.finish(state, run.problem, request.batch, head, request.first_query + query);
}

/// One thread's memory.
struct Scratch {
  static constexpr int64_t kRowStride = kMaxTileKeys + 32;  // spreads rows over the cache's sets

  Scratch(const Plan& plan, Arena& arena)
      : rows(arena.take<QueryRow>(plan.most_task_states)),
        groups(arena.take<RowGroup>(plan.most_task_states)),
        mask_rows(arena.take<const MaskTile*>(plan.most_task_states)),
        total(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        chunk(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        scores{arena.take<float>(kGroupRows * kRowStride), kRowStride},
        weights{arena.take<Element>(kGroupRows * kRowStride), kRowStride},
        prefetch_list(arena, plan.most_task_heads),
        operands(plan, arena) {}

  QueryRow* rows;
  RowGroup* groups;
  const MaskTile** mask_rows;  // without repeats in a row
  float* total;
  float* chunk;
  Matrix<float> scores;
  Matrix<Element> weights;
  PrefetchList prefetch_list;
  Operands operands;
};

template <class Products>
class Loop {
 public:
  Loop(const AttentionRun& run, const Task& task, Scratch& scratch, Products& products)
      : run_(run),
        task_(task),
        request_(run.pass.requests[task.request]),
        scratch_(scratch),
        products_(products),
        transform_(run.plan, run.problem),
        softmax_(run.plan.heads, transform_.unit()),
        groups_(ceil_div(task.rows.size(), Products::kRows)) {}

  void run(Worker worker) {
    const Range states{0, task_.states()};
    const Problem& problem = run_.problem;
    const int64_t lead = ceil_div(kRowsAhead, run_.plan.group_size());
    const auto prefetch = [&](const Rows& rows, int64_t query, int64_t head) {
      if (query + lead >= request_.queries) return;
      prefetch_row(rows, request_.batch, head, request_.first_query + query + lead);
    };
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      scratch_.rows[index] = transform_.describe(run_.plan, request_, query, head);
    });
    form_groups();
    find_tile(task_.keys.begin);
    Prefetcher first_tile =
        scratch_.prefetch_list.start(*next_, problem, task_.heads, states.size());
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      prefetch(problem.q, query, head);
      first_tile.step();
      scratch_.operands.load_query(problem, request_, query, head, index);
    });
    if (task_.split()) return leave_chunks(worker);
    merge_chunks(worker);
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      prefetch(problem.out, query, head);
      conclude(run_, softmax_, request_, query, head, scratch_.total + index * softmax_.stride());
    });
  }

 private:
  static constexpr int64_t kRowsAhead = 16;

  void form_groups() {
    for (int64_t index = 0; index < groups_ * task_.heads.size(); ++index) {
      RowGroup& group = scratch_.groups[index];
      group = {.rows = Products::group({0, task_.rows.size()}, index % groups_, groups_)
                           .shift(index / groups_ * task_.rows.size()),
               .all_keys = request_.keys,
               .mask_rows = {mask_rows_, mask_rows_}};
      for (int64_t member = group.rows.begin; member < group.rows.end; ++member) {
        const QueryRow& row = scratch_.rows[member];
        group.any_keys = group.any_keys.hull(row.keys);
        group.all_keys = group.all_keys.intersect(row.keys);
        if (mask_rows_ == 0 || scratch_.mask_rows[mask_rows_ - 1] != row.mask_tiles) {
          scratch_.mask_rows[mask_rows_++] = row.mask_tiles;
        }
        if (member == group.rows.begin) group.mask_rows.begin = mask_rows_ - 1;
      }
      group.mask_rows.end = mask_rows_;
    }
  }

  Range trim(Range mask_rows, Range keys) const {
    return transform_.trim(std::span(scratch_.mask_rows + mask_rows.begin, mask_rows.size()), keys);
  }

  int64_t chunk_end(int64_t position) const { return round_up(position + 1, request_.chunk_size); }

  void leave_chunks(Worker worker) {
    float* states = run_.split_states + task_.first_state * softmax_.stride();
    for (int64_t key = task_.keys.begin; key < task_.keys.end; key = chunk_end(key)) {
      attend_until(chunk_end(key), states, worker);
      states += task_.states() * softmax_.stride();
    }
  }

  void merge_chunks(Worker worker) {
    attend_until(chunk_end(next_->keys().begin), scratch_.total, worker);
    while (!next_->keys().empty() && !worker.interrupted()) {
      attend_until(chunk_end(next_->keys().begin), scratch_.chunk, worker);
      for (int64_t index = 0; index < task_.states(); ++index) {
        const int64_t offset = index * softmax_.stride();
        softmax_.merge(scratch_.total + offset, scratch_.chunk + offset);
      }
    }
  }

  void attend_until(int64_t end, float* states, Worker worker) {
    constexpr int64_t kKeysBetweenPolls = 4096;
    softmax_.clear(states, task_.states());
    while (!next_->keys().empty() && next_->keys().begin < end) {
      if (next_->origin() % kKeysBetweenPolls == 0 && worker.interrupted()) return;
      std::swap(tile_, next_);
      find_tile(tile_->keys().end);
      ahead_ = products_.look_ahead(*next_, run_.problem, task_.heads, groups_);
      for (int64_t head = 0; head < task_.heads.size(); ++head) {
        attend_tile(head, {states, softmax_.stride()});
      }
    }
  }

  /// Makes next_ the first tile from `position` on that some row sees, or else an empty one.
  void find_tile(int64_t position) {
    while (position < task_.keys.end) {
      const int64_t origin = round_down(position, products_.tile_keys());
      const int64_t end =
          std::min({origin + products_.tile_keys(), chunk_end(position), task_.keys.end});
      const Range keys = trim({0, mask_rows_}, {position, end});
      if (!keys.empty()) return next_->place(run_.plan, request_, origin, keys);
      position = end;
    }
    next_->place(run_.plan, request_, 0, {});
  }

  void attend_tile(int64_t head, Matrix<float> states) {
    const Tile& tile = *tile_;
    scratch_.operands.load_tile(run_.problem, tile, task_.heads.begin + head);
    products_.prepare(scratch_.operands, tile.span(tile.keys()), ahead_);

    for (const RowGroup& group : std::span(scratch_.groups + head * groups_, groups_)) {
      const Range keys = trim(group.mask_rows, group.any_keys.intersect(tile.keys()));
      if (!keys.empty()) attend_group(group, keys, states.from(group.rows.begin));
    }
  }

  void attend_group(const RowGroup& group, Range keys, Matrix<float> states) {
    const Range span = tile_->span(keys);
    const bool plain = span.size() == keys.size() && transform_.leaves(group, keys);
    if (!plain || !weigh_in_registers(group, span, states)) weigh(group, keys, plain, states);
    products_.accumulate(scratch_.weights, group.rows.size(), span, states, ahead_);
  }

  void weigh(const RowGroup& group, Range keys, bool plain, Matrix<float> states) {
    const Range span = tile_->span(keys);
    const int64_t count = group.rows.size();
    const std::span<const QueryRow> rows(scratch_.rows + group.rows.begin, count);
    const Matrix<float> scores = scratch_.scores;
    const Matrix<Element> weights = scratch_.weights;

    transform_.prefetch_masks(rows, keys);
    products_.score(scratch_.operands.queries().from(group.rows.begin), count, span, scores,
                    ahead_);
    for (int64_t row = 0; row < count && !plain; ++row) {
      transform_.apply(rows[row], *tile_, span, scores[row]);
    }
    const Softmax softmax = softmax_;  // a copy stays in registers across the stores
    for (int64_t row = 0; row < count; ++row) {
      softmax.weigh(scores[row], span, states[row], weights[row]);
    }
  }

  /// The same bits as weigh() in the commonest case. Otherwise it changes no state, and says so.
  [[gnu::noinline]] bool weigh_in_registers(const RowGroup& group, Range span,
                                            Matrix<float> states) {
    if constexpr (std::is_same_v<Products, PackedProducts> && !kMatrixUnit) {
      if (!products_.can_visit_scores(group.rows.size(), span, ahead_)) return false;
      const Softmax softmax = softmax_;
      const Matrix<Element> weights = scratch_.weights;
      for (int row = 0; row < Products::kRows; ++row) {
        if (softmax.empty(states[row])) return false;
      }
      auto sums = generate<Products::kRows>([](int) { return Float{}; });
      products_.visit_scores(scratch_.operands.queries().from(group.rows.begin), span, ahead_,
                             [&](int row, int64_t place, const auto& scores) FOVEAL_INLINED {
                               sums[row] =
                                   softmax.exponentiate(scores, softmax.reference(states[row]),
                                                        sums[row], weights[row] + place);
                             });
      if (std::ranges::any_of(sums, Softmax::too_heavy)) return false;
      for (int row = 0; row < Products::kRows; ++row) softmax.add(states[row], sums[row]);
      return true;
    } else {
      return false;
    }
  }

  const AttentionRun& run_;
  const Task& task_;
  const Request& request_;
  Scratch& scratch_;
  Products& products_;
  const ScoreTransform transform_;
  const Softmax softmax_;
  const int64_t groups_;  // of rows, for one head
  int64_t mask_rows_ = 0;
  std::array<Tile, 2> tiles_;
  Tile* tile_ = tiles_.data();
  Tile* next_ = tiles_.data() + 1;
  typename Products::Ahead ahead_;
};

/// A packed tile leaves most of the core's cache to the rows.
int64_t packed_tile_keys(const Plan& plan, int64_t rows) {
  constexpr uint64_t kTileBytes = 300 << 10;
  if (rows <= kFewRows) return kFewRowsTileKeys;
  const int64_t key_bytes = (plan.key_size() + plan.heads.value_size) * kSize<Element>;
  const auto keys = static_cast<int64_t>(std::bit_floor(kTileBytes / key_bytes));
  return std::clamp(keys, kFewRowsTileKeys, kMaxTileKeys);
}

int64_t scratch_bytes(const Plan& plan) {
  Arena arena;
  Scratch scratch(plan, arena);
  const PackedProducts packed(plan.heads, kMaxTileKeys, scratch.prefetch_list, arena);
  const DirectProducts direct(plan.heads, plan.most_task_heads, arena);
  return arena.used();
}

void attend(const AttentionRun& run, const Task& task, std::byte* memory, Worker worker) {
  Arena arena(memory);
  Scratch scratch(run.plan, arena);
  // The request decides, and never the task, since the two kinds of product round differently.
  const int64_t rows = run.pass.requests[task.request].queries * run.plan.group_size();
  if (rows <= DirectProducts::kMostRows) {
    DirectProducts direct(run.plan.heads, task.heads.size(), arena);
    Loop(run, task, scratch, direct).run(worker);
  } else {
    PackedProducts packed(run.plan.heads, packed_tile_keys(run.plan, rows), scratch.prefetch_list,
                          arena);
    Loop(run, task, scratch, packed).run(worker);
  }
}

void merge(const AttentionRun& run, const Task& task, Range states) {
  const Request& request = run.pass.requests[task.request];
  const Softmax softmax(run.plan.heads, ScoreTransform(run.plan, run.problem).unit());
  for_each_state(run.plan, task, states, [&](int64_t index, int64_t query, int64_t head) {
    conclude(run, softmax, request, query, head, join_chunks(run, softmax, task, index));
  });
}

constexpr AttentionKernels kKernels{kGroupRows, scratch_bytes, attend, merge};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const AttentionKernels& compiled_kernels<AttentionKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
