// The attention loop: chunks of keys, then tiles, then heads, then groups of rows.
//
// It owns the online softmax, masks, and the order in which states merge. Where keys and values lie
// and how they are multiplied is the business of a Reader, which has:
//
//   kRows, group(rows, index, count)        the rows that it multiplies together
//   tile_keys(), span(places)               a tile's size, and the places that it scores for some
//   load_queries(run, task, first_tile)
//   look_ahead(run, task, next, groups)     starts to prefetch the next tile
//   load_tile(run, tile, kv_head)
//   score(rows, span, scores)               scores = Q K^T
//   accumulate(weights, rows, places, out)  out += weights V
//   restore(heads, state)                   undoes what the layout did to values
#pragma once

#include <utility>

#include "backends/cpu/attention/prefetch.hpp"
#include "backends/cpu/attention/scores.hpp"
#include "backends/cpu/attention/softmax.hpp"
#include "backends/cpu/simd/matrix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Joins a row's state to those of earlier passes and, after the last, writes its output.
template <class Reader>
void conclude(const AttentionRun& run, const Softmax& softmax, const Request& request,
              int64_t query, int64_t head, float* state) {
  const int64_t token = request.first_query + query;
  if (run.plan.passes.size() > 1) {
    float* carried =
        run.carried_states + (token * run.plan.heads.query_heads + head) * softmax.stride();
    if (&run.pass == &run.plan.passes.front()) softmax.clear(carried, 1);
    softmax.merge(carried, state);
    state = carried;
    if (&run.pass != &run.plan.passes.back()) return;
  }
  Reader::restore(run.plan.heads, state);
  softmax.finish(state, run.problem, request.batch, head, token);
}

/// Merges, in the order of their keys, some of the states that split tasks left.
template <class Reader>
void merge(const AttentionRun& run, const Task& task, Range states) {
  const Request& request = run.pass.requests[task.request];
  const Softmax softmax(run.plan.heads, ScoreTransform(run.plan, run.problem).unit());
  for_each_state(run.plan, task, states, [&](int64_t index, int64_t query, int64_t head) {
    float* total = run.split_states + (task.first_state + index) * softmax.stride();
    for (int64_t chunk = 1; chunk < request.chunks(task.keys).size(); ++chunk) {
      softmax.merge(total, total + chunk * task.states() * softmax.stride());
    }
    conclude<Reader>(run, softmax, request, query, head, total);
  });
}

/// One thread's memory, beside its reader's.
struct LoopScratch {
  static constexpr int64_t kRowStride = kMaxTileKeys + 32;  // spreads rows over the cache's sets

  LoopScratch(const Plan& plan, Arena& arena)
      : rows(arena.take<QueryRow>(plan.most_task_states)),
        groups(arena.take<RowGroup>(plan.most_task_states)),
        mask_rows(arena.take<const MaskTile*>(plan.most_task_states)),
        total(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        chunk(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        scores{arena.take<float>(kGroupRows * kRowStride), kRowStride},
        weights{arena.take<Element>(kGroupRows * kRowStride), kRowStride} {}

  QueryRow* rows;
  RowGroup* groups;
  const MaskTile** mask_rows;  // without repeats in a row
  float* total;
  float* chunk;
  Matrix<float> scores;
  Matrix<Element> weights;
};

/// Of a thread whose reader is made from these arguments, and then an arena.
template <class Reader, class... Arguments>
int64_t thread_bytes(const Plan& plan, const Arguments&... arguments) {
  Arena arena;
  const Reader reader(plan, arguments..., arena);
  const LoopScratch scratch(plan, arena);
  return arena.used();
}

template <class Reader>
class Loop {
 public:
  template <class... Arguments>
  Loop(const AttentionRun& run, const Task& task, Arena arena, const Arguments&... arguments)
      : run_(run),
        task_(task),
        request_(run.pass.requests[task.request]),
        reader_(run.plan, arguments..., arena),
        scratch_(run.plan, arena),
        transform_(run.plan, run.problem),
        softmax_(run.plan.heads, transform_.unit()),
        groups_(ceil_div(task.rows.size(), Reader::kRows)) {}

  void run(Worker worker) {
    const Range states{0, task_.states()};
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      scratch_.rows[index] = transform_.describe(run_.plan, request_, query, head);
    });
    form_groups();
    find_tile(task_.keys.begin);
    reader_.load_queries(run_, task_, *next_);
    if (task_.split()) return leave_chunks(worker);
    merge_chunks(worker);
    const RowPrefetcher ahead(run_.plan, request_, run_.problem.out);
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      ahead.follow(query, head);
      conclude<Reader>(run_, softmax_, request_, query, head,
                       scratch_.total + index * softmax_.stride());
    });
  }

 private:
  void form_groups() {
    for (int64_t index = 0; index < groups_ * task_.heads.size(); ++index) {
      RowGroup& group = scratch_.groups[index];
      group = {.rows = Reader::group({0, task_.rows.size()}, index % groups_, groups_)
                           .shift(index / groups_ * task_.rows.size()),
               .all_keys = {0, kMaxPosition},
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
      find_tile(tile_->end());
      reader_.look_ahead(run_, task_, *next_, groups_);
      for (int64_t head = 0; head < task_.heads.size(); ++head) {
        reader_.load_tile(run_, *tile_, task_.heads.begin + head);
        for (const RowGroup& group : std::span(scratch_.groups + head * groups_, groups_)) {
          attend_group(group, Matrix<float>{states, softmax_.stride()}.from(group.rows.begin));
        }
      }
    }
  }

  /// Makes next_ the first tile from `position` on that some row sees, or else an empty one.
  void find_tile(int64_t position) {
    while (position < task_.keys.end) {
      const int64_t origin = round_down(position, reader_.tile_keys());
      const int64_t end =
          std::min({origin + reader_.tile_keys(), chunk_end(position), task_.keys.end});
      if (run_.plan.lists) {
        gather_tile(origin, {position, end});
      } else {
        next_->place(run_.plan, request_, origin, trim({0, mask_rows_}, {position, end}));
      }
      if (!next_->keys().empty()) return;
      position = end;
    }
    next_->place(run_.plan, request_, 0, {});
  }

  /// The task's rows are those of one query.
  void gather_tile(int64_t origin, Range places) {
    const int64_t query = task_.rows.begin / run_.plan.group_size();
    const Row list = run_.problem.key_indices.at(request_.batch, task_.heads.begin,
                                                 request_.first_query + query);
    next_->gather(run_.plan, request_, origin, places, list,
                  run_.plan.visible_keys(request_, query));
  }

  void attend_group(const RowGroup& group, Matrix<float> states) {
    const Range keys = trim(group.mask_rows, group.any_keys.intersect(tile_->keys()));
    if (keys.empty()) return;
    const Range places = keys.shift(-tile_->origin());
    const Range span = Reader::span(places);
    const bool plain = span.size() == keys.size() && transform_.leaves(group, keys);
    bool done = false;
    if constexpr (!kMatrixUnit && requires { &Reader::can_visit_scores; }) {
      done = plain && softmax_in_registers(group, span, states);
    }
    if (!done) softmax_in_memory(group, keys, span, plain, states);
    reader_.accumulate(scratch_.weights, group.rows.size(), places, states);
  }

  void softmax_in_memory(const RowGroup& group, Range keys, Range span, bool plain,
                         Matrix<float> states) {
    const int64_t count = group.rows.size();
    const std::span<const QueryRow> rows(scratch_.rows + group.rows.begin, count);
    const Matrix<float> scores = scratch_.scores;
    const Matrix<Element> weights = scratch_.weights;

    transform_.prefetch_masks(rows, keys);
    reader_.score(group.rows, span, scores);
    for (int64_t row = 0; row < count && !plain; ++row) {
      transform_.apply(rows[row], *tile_, span, scores[row]);
    }
    const Softmax softmax = softmax_;  // a copy stays in registers across the stores
    for (int64_t row = 0; row < count; ++row) {
      softmax.update(scores[row], span, states[row], weights[row]);
    }
  }

  /// The same bits in the commonest case, for a reader that can hand over scores as it makes them.
  /// Otherwise it changes no state, and says so.
  [[gnu::noinline]] bool softmax_in_registers(const RowGroup& group, Range span,
                                              Matrix<float> states) {
    if (!reader_.can_visit_scores(group.rows.size(), span)) return false;
    const Softmax softmax = softmax_;
    const Matrix<Element> weights = scratch_.weights;
    for (int row = 0; row < Reader::kRows; ++row) {
      if (softmax.empty(states[row])) return false;
    }
    auto sums = generate<Reader::kRows>([](int) { return Float{}; });
    reader_.visit_scores(group.rows.begin, span,
                         [&](int row, int64_t place, const auto& scores) FOVEAL_INLINED {
                           sums[row] = softmax.exponentiate(scores, softmax.reference(states[row]),
                                                            sums[row], weights[row] + place);
                         });
    if (std::ranges::any_of(sums, Softmax::needs_rescale)) return false;
    for (int row = 0; row < Reader::kRows; ++row) softmax.add(states[row], sums[row]);
    return true;
  }

  const AttentionRun& run_;
  const Task& task_;
  const Request& request_;
  Reader reader_;
  const LoopScratch scratch_;
  const ScoreTransform transform_;
  const Softmax softmax_;
  const int64_t groups_;  // of rows, for one head
  int64_t mask_rows_ = 0;
  std::array<Tile, 2> tiles_;
  Tile* tile_ = tiles_.data();
  Tile* next_ = tiles_.data() + 1;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
