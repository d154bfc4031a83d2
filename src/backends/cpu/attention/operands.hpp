// What the two products of a tile work on.
#pragma once

#include "backends/cpu/attention/rotary.hpp"
#include "backends/cpu/attention/tile.hpp"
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
class Operands {
 public:
  Operands(const Plan& plan, Arena& arena)
      : plan_(plan),
        rotator_(plan.rotary, arena),
        queries_{nullptr, round_up(key_steps(plan.heads) * kPack + kOperandElements - 1, 32)},
        floats_(arena.take<float>(round_up(plan.key_size(), kLanes))),
        key_copies_(take_copies(arena, plan.heads.head_size)),
        rope_copies_(take_copies(arena, plan.heads.rope_size)),
        value_copies_(take_copies(arena, plan.heads.value_size)) {
    queries_.data = arena.take<Element>(plan.most_task_states * queries_.stride);
  }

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

  void load_tile(const Problem& problem, const Tile& tile, int64_t head) {
    load_rows(problem.k, tile, head, plan_.rotary && !problem.k_rope, key_copies_, keys);
    if (problem.k_rope) {
      load_rows(problem.k_rope, tile, head, bool{plan_.rotary}, rope_copies_, rope_keys);
    }
    load_rows(problem.v, tile, head, false, value_copies_, values);
  }

  Matrix<Element> queries() const { return queries_; }

  TileRows keys;
  TileRows rope_keys;  // of size 0 if there are none
  TileRows values;

 private:
  static Matrix<float> take_copies(Arena& arena, int64_t size) {
    const int64_t stride = round_up(size, kLanes);
    return {arena.take<float>(kMaxTileKeys * stride), stride};
  }

  void load_rows(const Rows& cache, const Tile& tile, int64_t head, bool rotates,
                 Matrix<float> copies, TileRows& found) {
    tile.locate(cache, head, found);
    if (cache.contiguous() && !rotates) return;
    found.dtype = DType::kFloat32;
    for (int64_t position = tile.keys().begin; position < tile.keys().end; ++position) {
      const int64_t place = position - tile.origin();
      const Row row{const_cast<std::byte*>(found.rows[place]), cache.dtype, cache.feature_stride};
      if (rotates) {
        rotator_.rotate(row, position, copies[place]);
      } else {
        read_row(row, cache.size, copies[place]);
      }
      found.rows[place] = reinterpret_cast<const std::byte*>(copies[place]);
    }
  }

  const Plan& plan_;
  Rotator rotator_;
  Matrix<Element> queries_;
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
