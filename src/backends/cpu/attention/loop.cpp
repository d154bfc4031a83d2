// The attention loop: chunks, then tiles, then heads, then groups of rows.
#include <utility>

#include "backends/cpu/attention/direct_products.hpp"
#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/packed_products.hpp"
#include "backends/cpu/attention/scores.hpp"
#include "backends/cpu/attention/softmax.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

/// Calls visit(index, query, query head) for some of a task's states.
template <class Visitor>
void for_each_state(const Plan& plan, const Task& task, Range states, const Visitor& visit) {
  const int64_t group = plan.group_size();
  for (int64_t index = states.begin; index < states.end;) {
    const int64_t kv_head = task.heads.begin + index / task.rows.size();
    const int64_t row = task.rows.begin + index % task.rows.size();
    const int64_t end = std::min(states.end, index + task.rows.end - row);
    for (int64_t query = row / group, member = row % group; index < end; ++index) {
      visit(index, query, kv_head * group + member);
      if (++member == group) {
        member = 0;
        ++query;
      }
    }
  }
}

/// Joins a row's state to those of earlier passes, and after the last one writes its result.
void conclude(const AttentionRun& run, const Softmax& softmax, const Request& request,
              int64_t query, int64_t head, float* state) {
  if (run.plan.passes.size() > 1) {
    const int64_t row = (request.first_token + query) * run.plan.heads.query_heads + head;
    float* carried = run.carried_states + row * softmax.stride();
    if (&run.pass == &run.plan.passes.front()) softmax.clear(carried, 1);
    softmax.merge(carried, state);
    if (&run.pass != &run.plan.passes.back()) return;
    state = carried;
  }
  softmax.finish(state, run.problem, request.batch, head, request.first_query + query);
}

/// One thread's memory.
struct Scratch {
  Scratch(const Plan& plan, Arena& arena)
      : rows(arena.take<QueryRow>(plan.most_task_states)),
        total(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        chunk(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
        scores{arena.take<float>(kTileRows * kMaxTileKeys), kMaxTileKeys},
        weights{arena.take<Element>(kTileRows * kMaxTileKeys), kMaxTileKeys},
        packed(plan.heads, arena),
        prefetch_list(arena, plan.most_task_heads),
        operands(plan, arena) {}

  QueryRow* rows;
  float* total;
  float* chunk;
  Matrix<float> scores;
  Matrix<Element> weights;
  PackedProducts packed;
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
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      scratch_.rows[index] = transform_.describe(run_.plan, request_, query, head);
      scratch_.operands.load_query(run_.problem, request_, query, head, index);
    });
    find_tile(task_.keys.begin);
    if (task_.split()) return leave_chunks(worker);
    merge_chunks(worker);
    for_each_state(run_.plan, task_, states, [&](int64_t index, int64_t query, int64_t head) {
      conclude(run_, softmax_, request_, query, head, scratch_.total + index * softmax_.stride());
    });
  }

 private:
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
      prefetcher_ = scratch_.prefetch_list.start(
          *next_, run_.problem, task_.heads, products_.prefetches() * groups_ * task_.heads.size());
      for (int64_t head = 0; head < task_.heads.size(); ++head) {
        attend_tile(head, {states, softmax_.stride()});
      }
    }
  }

  /// Makes next_ the first tile from `position` on that some row sees, or else an empty one.
  void find_tile(int64_t position) {
    const std::span<const QueryRow> rows(scratch_.rows, task_.states());
    while (position < task_.keys.end) {
      const int64_t origin = round_down(position, Products::kTileKeys);
      const int64_t end =
          std::min({origin + Products::kTileKeys, chunk_end(position), task_.keys.end});
      const Range keys = transform_.trim(rows, {position, end});
      if (!keys.empty()) return next_->place(run_.plan, request_, origin, keys);
      position = end;
    }
    next_->place(run_.plan, request_, 0, {});
  }

  void attend_tile(int64_t head, Matrix<float> states) {
    const Tile& tile = *tile_;
    scratch_.operands.load_tile(run_.problem, tile, task_.heads.begin + head);
    products_.prepare(scratch_.operands, tile.span(tile.keys()));

    const Range head_rows = Range{0, task_.rows.size()}.shift(head * task_.rows.size());
    for (int64_t group = 0; group < groups_; ++group) {
      const Range part = head_rows.part(group, groups_);
      const std::span<const QueryRow> rows(scratch_.rows + part.begin, part.size());
      Range keys;
      for (const QueryRow& row : rows) keys = keys.hull(row.keys);
      keys = transform_.trim(rows, keys.intersect(tile.keys()));
      if (keys.empty()) continue;

      const Range span = tile.span(keys);
      products_.score(scratch_.operands.queries().from(part.begin), part.size(), span,
                      scratch_.scores, prefetcher_);
      for (int64_t row = 0; row < part.size(); ++row) {
        transform_.apply(rows[row], tile, span, scratch_.scores[row]);
        softmax_.weigh(scratch_.scores[row], span, states[part.begin + row], scratch_.weights[row]);
      }
      products_.accumulate(scratch_.weights, part.size(), span, states.from(part.begin),
                           prefetcher_);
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
  std::array<Tile, 2> tiles_;
  Tile* tile_ = tiles_.data();
  Tile* next_ = tiles_.data() + 1;
  Prefetcher prefetcher_;
};

int64_t scratch_bytes(const Plan& plan) {
  Arena arena;
  const Scratch scratch(plan, arena);
  return arena.used();
}

void attend(const AttentionRun& run, const Task& task, std::byte* memory, Worker worker) {
  Arena arena(memory);
  Scratch scratch(run.plan, arena);
  // The request decides, and never the task, since the two kinds of product round differently.
  if (run.pass.requests[task.request].queries * run.plan.group_size() <= DirectProducts::kMostRows) {
    DirectProducts direct(run.plan.heads);
    Loop(run, task, scratch, direct).run(worker);
  } else {
    Loop(run, task, scratch, scratch.packed).run(worker);
  }
}

void merge(const AttentionRun& run, const Task& task, Range states) {
  const Request& request = run.pass.requests[task.request];
  const Softmax softmax(run.plan.heads, ScoreTransform(run.plan, run.problem).unit());
  const int64_t chunks = request.chunks(task.keys).size();
  for_each_state(run.plan, task, states, [&](int64_t index, int64_t query, int64_t head) {
    float* total = run.split_states + (task.first_state + index) * softmax.stride();
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      softmax.merge(total, total + chunk * task.states() * softmax.stride());
    }
    conclude(run, softmax, request, query, head, total);
  });
}

constexpr AttentionKernels kKernels{kTileRows, scratch_bytes, attend, merge};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const AttentionKernels& compiled_kernels<AttentionKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
