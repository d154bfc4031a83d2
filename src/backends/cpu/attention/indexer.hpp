// The indexer of sparse attention. A tile of keys is packed once for a few queries, and each
// query's scores go straight to its top k.
#pragma once

#include "backends/cpu/attention/packing_reader.hpp"
#include "backends/cpu/attention/top_keys.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class Indexer {
 public:
  Indexer(const Plan& shape, Arena& arena)
      : reader_(shape, kTileKeys, arena),
        heads_(shape.heads.query_heads),
        weights_(arena.take<float>(shape.most_task_states)),
        dots_{arena.take<float>(kGroupRows * kStride), kStride} {}

  void score(const IndexerRun& given, const Task& task, std::span<TopKeys> best, Worker worker) {
    const Plan& plan = given.plan;
    const Selection& selection = given.selection;
    const Request& request = plan.passes[0].requests[task.request];
    Problem problem{.q = selection.q, .k = selection.k, .v = selection.k};
    problem.v.size = 0;
    const AttentionRun run{plan, problem, nullptr, plan.passes[0]};
    for_each_state(plan, task, {0, task.states()}, [&](int64_t row, int64_t query, int64_t head) {
      const Rows& all = selection.weights;
      weights_[row] = all ? read_one(all.at(request.batch, head, request.first_query + query)) : 1;
    });

    Tile* tile = tiles_.data();
    Tile* next = tile + 1;
    const auto find = [&](int64_t position) {
      const int64_t origin = round_down(position, kTileKeys);
      next->place(plan, request, origin, task.keys.intersect({position, origin + kTileKeys}));
    };
    find(task.keys.begin);
    reader_.load_queries(run, task, *next);
    while (!next->keys().empty() && (next->origin() % 4096 != 0 || !worker.interrupted())) {
      std::swap(tile, next);
      find(tile->end());
      reader_.look_ahead(run, task, *next, std::ssize(best) * groups());
      reader_.load_tile(run, *tile, 0);
      for (int64_t index = 0; index < std::ssize(best); ++index) {
        const Range seen = plan.visible_keys(request, task.rows.begin / heads_ + index);
        offer(index, seen.intersect(tile->keys()), tile->origin(), best[index]);
      }
    }
  }

 private:
  static constexpr int64_t kTileKeys = 128;
  static constexpr int64_t kStride = kTileKeys + 32;

  int64_t groups() const { return ceil_div(heads_, kGroupRows); }

  void offer(int64_t query, Range keys, int64_t origin, TopKeys& best) {
    if (keys.empty()) return;
    const Range places = keys.shift(-origin);
    const Range span = PackingReader::span(places);
    alignas(Float) float scores[kTileKeys] = {};
    for (int64_t group = 0; group < groups(); ++group) {
      const Range rows = row_group(Range{0, heads_}.shift(query * heads_), group, groups());
      reader_.score(rows, span, dots_);
      for (int64_t place = span.begin; place < span.end; place += kLanes) {
        Float sum = load(scores + place);
        for (int64_t row = 0; row < rows.size(); ++row) {
          sum = fma(max(Float{}, load(dots_[row] + place)), splat(weights_[rows.begin + row]), sum);
        }
        store(scores + place, sum);
      }
    }
    for (int64_t first = span.begin; first < span.end; first += kLanes) {
      if (!any_greater(load(scores + first), splat(best.threshold()))) continue;
      const Range own = places.intersect({first, first + kLanes});
      for (int64_t place = own.begin; place < own.end; ++place) {
        best.offer(scores[place], origin + place);
      }
    }
  }

  PackingReader reader_;
  int64_t heads_;
  float* weights_;  // of each row
  Matrix<float> dots_;
  std::array<Tile, 2> tiles_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
