// What the two readers of a caller's arrays share.
#pragma once

#include "backends/cpu/attention/prefetch.hpp"
#include "backends/cpu/attention/rotary.hpp"
#include "backends/cpu/simd/matrix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// A query is its plain features, padded to whole blocks of steps, and then any rotary ones.
constexpr int64_t rope_column(const Heads& heads) {
  return round_up(heads.head_size, kBlockSteps * kPack);
}
constexpr int64_t key_steps(const Heads& heads) {
  return round_up(ceil_div(rope_column(heads) + heads.rope_size, kPack), kBlockSteps);
}

/// Presents queries as rows of elements, and a tile as contiguous rows: where they lie if it can,
/// or as float32 copies if they must be gathered or rotated.
class StridedReader {
 public:
  StridedReader(const Plan& plan, Arena& arena)
      : plan_(plan),
        prefetch_list_(arena, plan.most_task_heads),
        queries_{nullptr, round_up(key_steps(plan.heads) * kPack + kOperandElements - 1, 32)},
        rotator_(plan.rotary, arena),
        floats_(arena.take<float>(round_up(plan.key_size(), kLanes))),
        key_copies_(take_copies(arena, plan.heads.head_size)),
        rope_copies_(take_copies(arena, plan.heads.rope_size)),
        value_copies_(take_copies(arena, plan.heads.value_size)) {
    queries_.data = arena.take<Element>(plan.most_task_states * queries_.stride);
  }

  static Range span(Range places) { return places.widen_to(kKeyStep); }
  static void restore(const Heads& /*heads*/, float* /*state*/) {}

  void load_queries(const AttentionRun& run, const Task& task, const Tile& first_tile) {
    const Request& request = run.pass.requests[task.request];
    const RowPrefetcher queries(plan_, request, run.problem.q);
    Prefetcher keys = prefetch_list_.start(first_tile, run.problem, task.heads, task.states());
    for_each_state(plan_, task, {0, task.states()}, [&](int64_t row, int64_t query, int64_t head) {
      queries.follow(query, head);
      keys.step();
      load_query(run.problem, request, query, head, row);
    });
  }

 protected:
  void locate(const Problem& problem, const Tile& tile, int64_t head) {
    load_rows(problem.k, tile, head, plan_.rotary && !problem.k_rope, key_copies_, keys_);
    if (problem.k_rope) {
      load_rows(problem.k_rope, tile, head, bool{plan_.rotary}, rope_copies_, rope_keys_);
    }
    load_rows(problem.v, tile, head, false, value_copies_, values_);
    located_head_ = head;
  }

  const Plan& plan_;
  PrefetchList prefetch_list_;
  Matrix<Element> queries_;
  TileRows keys_, rope_keys_, values_;

 private:
  void load_query(const Problem& problem, const Request& request, int64_t query, int64_t head,
                  int64_t index) {
    const int64_t token = request.first_token + query;
    const auto load_part = [&](const Rows& part, bool rotates, Element* elements) {
      const Row row = part.at(request.batch, head, request.first_query + query);
      if (row.contiguous() && !rotates) {
        return with_storage(row.dtype,
                            [&]<class T>(T) { to_elements<T>(row.data, part.size, elements); });
      }
      if (rotates) {
        rotator_.rotate(row, plan_.positions[token] + plan_.rotary.query_shifts[token], floats_);
      } else {
        read_row(row, part.size, floats_);
      }
      to_elements<float>(floats_, part.size, elements);
    };
    load_part(problem.q, plan_.rotary && !problem.q_rope, queries_[index]);
    if (problem.q_rope) {
      load_part(problem.q_rope, bool{plan_.rotary}, queries_[index] + rope_column(plan_.heads));
    }
  }

  static Matrix<float> take_copies(Arena& arena, int64_t size) {
    const int64_t stride = round_up(size, kLanes);
    return {arena.take<float>(kMaxTileKeys * stride), stride};
  }

  void load_rows(const Rows& cache, const Tile& tile, int64_t head, bool rotates,
                 Matrix<float> copies, TileRows& found) {
    const bool in_place = cache.contiguous() && !rotates;
    if (in_place && head > located_head_) {  // the same tile, whose pages need no second look
      const int64_t shift = (head - located_head_) * cache.head_stride;
      const Range places = tile.keys().shift(-tile.origin());
      for (int64_t place = places.begin; place < places.end; ++place) found.rows[place] += shift;
      return;
    }
    tile.locate(cache, head, found);
    if (in_place) return;
    found.dtype = DType::kFloat32;
    const Range places = tile.keys().shift(-tile.origin());
    for (int64_t place = places.begin; place < places.end; ++place) {
      const Row row{const_cast<std::byte*>(found.rows[place]), cache.dtype, cache.feature_stride};
      if (rotates) {
        rotator_.rotate(row, tile.position(place), copies[place]);
      } else {
        read_row(row, cache.size, copies[place]);
      }
      found.rows[place] = reinterpret_cast<const std::byte*>(copies[place]);
    }
  }

  int64_t located_head_ = INT64_MAX;
  Rotator rotator_;
  float* floats_;
  Matrix<float> key_copies_, rope_copies_, value_copies_;
};

/// One step of the strips that one load covers: `column` onwards of the kPack keys from `place`.
template <class T, class... Count>
FOVEAL_INLINE auto load_value_step(const TileRows& values, int64_t place, int64_t column,
                                   Count... count) {
  const auto address = [&](int key) { return values.rows[place + key] + column * kSize<T>; };
  if constexpr (kPack == 1) {
    return load_operands<T>(address(0), count...);
  } else {
    return interleave(
        generate<kPack>([&](int key) { return load_operand<T>(address(key), count...); }));
  }
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
