// The reader for many rows. Each tile of keys and values is packed into strips once, in the
// core's own cache, and then serves every row of the task.
#pragma once

#include "backends/cpu/attention/strided_reader.hpp"
#include "backends/cpu/attention/strip_multiplier.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class PackingReader : public StridedReader {
 public:
  static constexpr int kRows = kGroupRows;

  PackingReader(const Plan& plan, int64_t tile_keys, Arena& arena)
      : StridedReader(plan, arena),
        tile_keys_(tile_keys),
        key_steps_(key_steps(plan.heads)),
        value_strips_(ceil_div(plan.heads.value_size, kLanes)),
        // Odd strides keep the strips of one register tile in different cache sets.
        key_tile_{nullptr, (key_steps_ + 2 * kLanes) | 1},
        value_tile_{nullptr, tile_keys / kPack + 1} {
    key_tile_.data = arena.take<Operand>(tile_keys / kLanes * key_tile_.stride);
    value_tile_.data = arena.take<Operand>(round_up(value_strips_, kPack) * value_tile_.stride);
  }

  static Range group(Range rows, int64_t index, int64_t count) {
    return row_group(rows, index, count);
  }
  int64_t tile_keys() const { return tile_keys_; }

  /// Paced by the steps that a whole tile takes, for so many groups of rows.
  void look_ahead(const AttentionRun& run, const Task& task, const Tile& next, int64_t groups) {
    const int64_t loads = tile_keys_ / kLanes * key_steps_ + tile_keys_ / kPack * value_strips_;
    const int64_t steps = (loads / 4 + groups * loads / kTileStrips) * task.heads.size();
    prefetcher_ = prefetch_list_.start(next, run.problem, task.heads, steps);
  }

  void load_tile(const AttentionRun& run, const Tile& tile, int64_t head) {
    locate(run.problem, tile, head);
    pack_keys(keys_, tile.span(), 0);
    if (run.problem.k_rope) pack_keys(rope_keys_, tile.span(), rope_column(plan_.heads) / kPack);
    pack_values(values_, tile.span());
  }

  void score(Range rows, Range span, Matrix<float> scores) {
    // Long sums go in pieces, which keeps float32 within its bound for the largest heads.
    const int64_t piece = ceil_div(key_steps_, ceil_div(key_steps_, kMostSteps));
    for (int64_t step = 0; step < key_steps_; step += piece) {
      multiplier_.multiply(queries_.from(rows.begin, step * kPack), rows.size(),
                           key_tile_.from(span.begin / kLanes, step), span.size() / kLanes,
                           std::min(piece, key_steps_ - step), scores.from(0, span.begin), step > 0,
                           prefetcher_);
    }
  }

  bool can_visit_scores(int64_t rows, Range span) const {
    return rows == kRows && span.size() % kPanelKeys == 0 && key_steps_ <= kMostSteps &&
           prefetcher_.sparse();
  }

  /// Calls visit(row, place, vectors) with the same scores as score() stores.
  template <class Visitor>
  FOVEAL_INLINE void visit_scores(int64_t first_row, Range span, const Visitor& visit) {
    const Matrix<Element> queries = queries_.from(first_row);
    for (int64_t place = span.begin; place < span.end; place += kPanelKeys) {
      const Matrix<Operand> right = key_tile_.from(place / kLanes);
      prefetcher_.burst(key_steps_);
      const auto sums =
          multiply<kRows, kTileStrips>(queries.data, queries.stride, key_steps_, [&](int64_t step) {
            return generate<kTileStrips>([&](int strip) { return right[strip][step]; });
          });
      FOVEAL_UNROLL
      for (int row = 0; row < kRows; ++row) visit(row, place, sums[row]);
    }
  }

  void accumulate(Matrix<Element> weights, int64_t rows, Range places, Matrix<float> states) {
    const Range keys = span(places);
    multiplier_.multiply(weights.from(0, keys.begin), rows, value_tile_.from(0, keys.begin / kPack),
                         value_strips_, keys.size() / kPack, states, true, prefetcher_);
  }

 private:
  // In one piece of a score's sum, which AMX takes whole.
  static constexpr int64_t kMostSteps = kMatrixUnit ? kMaxHeadSize : 128;
  static constexpr int64_t kPanelKeys = int64_t{kTileStrips} * kLanes;

  void pack_keys(const TileRows& keys, Range span, int64_t first_step) {
    with_storage(keys.dtype, [&]<class T>(T) {
      Prefetcher ahead = prefetcher_;
      for (int64_t place = span.begin; place < span.end; place += kLanes) {
        Operand* strip = key_tile_[place / kLanes] + first_step;
        for (int64_t column = 0; column < keys.size; column += kLoadElements<T>) {
          const int64_t left = keys.size - column;
          auto square = generate<kLanes>([&](int key) {
            const std::byte* source = keys.rows[place + key] + column * kSize<T>;
            // Pairs that are yet to be widened take half the shuffles.
            if constexpr (kUnzips<T>) return load_prefix<Operand>(source, left * kSize<T>);
            return load_operand<T>(source, left);
          });
          ahead.step(kLanes / 4 * kLoadOperands<T>);
          transpose(square);
          FOVEAL_UNROLL
          for (const Operand step : square) {
            if constexpr (kUnzips<T>) {
              for (const Operand part : widen_even_and_odd(bit_cast<Words>(step))) *strip++ = part;
            } else {
              *strip++ = step;
            }
          }
        }
      }
      prefetcher_ = ahead;
    });
  }

  void pack_values(const TileRows& values, Range span) {
    with_storage(values.dtype, [&]<class T>(T) {
      const Matrix<Operand> strips = value_tile_;
      const int64_t size = values.size;
      Prefetcher ahead = prefetcher_;
      for (int64_t place = span.begin; place < span.end; place += kPack) {
        for (int64_t column = 0; column < size; column += kOperandElements) {
          if (column / kOperandElements % (4 / kPack) == 0) ahead.step();
          const auto step = interleave(generate<kPack>([&](int key) {
            return load_operand<T>(values.rows[place + key] + column * kSize<T>, size - column);
          }));
          FOVEAL_UNROLL
          for (int strip = 0; strip < kPack; ++strip) {
            strips[column / kLanes + strip][place / kPack] = step[strip];
          }
        }
      }
      prefetcher_ = ahead;
    });
  }

  Prefetcher prefetcher_;
  StripMultiplier multiplier_;
  int64_t tile_keys_;
  int64_t key_steps_;
  int64_t value_strips_;
  Matrix<Operand> key_tile_;    // [strip of keys][step along the features]
  Matrix<Operand> value_tile_;  // [strip of features][step along the keys]
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
