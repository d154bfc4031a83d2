// The reader for a few rows, which multiplies keys and values where they lie: packing a tile would
// cost more than multiplying by it.
#pragma once

#include <utility>

#include "backends/cpu/attention/rows_ahead.hpp"
#include "backends/cpu/attention/strided_reader.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class DirectReader : public StridedReader {
 public:
  static constexpr int kRows = kTileStrips == 4 ? 4 : 2;
  /// In a request. Packing is the slowest for AVX-512's float32, and AMX repays it the soonest.
  static constexpr int64_t kMostRows = kMatrixUnit ? 2 : kPack == 1 && kLanes == 16 ? 24 : 8;

  DirectReader(const Plan& plan, Arena& arena)
      : StridedReader(plan, arena), list_(arena, plan.most_task_heads) {}

  static Range group(Range rows, int64_t index, int64_t count) { return rows.part(index, count); }
  static int64_t tile_keys() { return kFewRowsTileKeys; }

  void look_ahead(const AttentionRun& run, const Task& task, const Tile& next, int64_t /*groups*/) {
    later_heads_ = list_.list(next, run.problem, task.heads);
  }

  /// Each head takes the next part of the rows ahead.
  void load_tile(const AttentionRun& run, const Tile& tile, int64_t head) {
    locate(run.problem, tile, head);
    ahead_ = std::exchange(later_heads_, later_heads_.from(tile_keys()));
  }

  void score(Range rows, Range span, Matrix<float> scores) const {
    const Matrix<Element> queries = queries_.from(rows.begin);
    const auto score_part = [&](const TileRows& keys, int64_t column, RowPointers ahead) {
      with_storage(keys.dtype, [&]<class T>(T) {
        with_constant<kRows>(rows.size(), [&]<int kRowCount>(Constant<kRowCount>) {
          score_keys<T, kRowCount>(queries.from(0, column), keys, span, scores, column > 0, ahead);
        });
      });
    };
    score_part(keys_, 0, ahead_.keys);
    if (plan_.heads.rope_size > 0)
      score_part(rope_keys_, rope_column(plan_.heads), ahead_.rope_keys);
  }

  void accumulate(Matrix<Element> weights, int64_t rows, Range places, Matrix<float> states) const {
    const TileRows& values = values_;
    const Range span = StridedReader::span(places);
    with_storage(values.dtype, [&]<class T>(T) {
      with_constant<kRows>(rows, [&]<int kRowCount>(Constant<kRowCount>) {
        constexpr int kLoad = kLoadElements<T>;
        const int64_t whole = round_down(values.size, kLoad);
        for (int64_t column = 0; column < whole; column += 4 * kLanes) {
          with_constant<4 * kLanes / kLoad>((whole - column) / kLoad, [&]<int kLoads>(
                                                                          Constant<kLoads>) {
            add_values<T, kRowCount, kLoads>(weights, values, span, column, states, ahead_.values);
          });
        }
        if (whole < values.size) {
          add_values<T, kRowCount, 1>(weights, values, span, whole, states, ahead_.values,
                                      values.size - whole);
        }
      });
    });
  }

 private:
  using RowPointers = const std::byte* const*;

  /// Queries as [step][row], their features in the order in which keys of type T load.
  template <class T, int kRowCount>
  FOVEAL_INLINE static void arrange(Matrix<Element> queries, int64_t size, Operand* arranged) {
    for (int64_t column = 0; column < size; column += kLoadElements<T>) {
      for (int row = 0; row < kRowCount; ++row) {
        auto parts = generate<kLoadOperands<T>>([&](int part) {
          const int64_t first = column + int64_t{part} * kOperandElements;
          return load_operand<Element>(queries[row] + first, size - first);
        });
        if constexpr (kUnzips<T>) parts = unzip(parts[0], parts[1]);
        for (int part = 0; part < kLoadOperands<T>; ++part)
          arranged[part * kRowCount + row] = parts[part];
      }
      arranged += kLoadOperands<T> * kRowCount;
    }
  }

  template <class T, int kRowCount>
  FOVEAL_INLINE static Sums<kRowCount, 4> dot_four(const Operand* queries, RowPointers keys,
                                                   int64_t size, RowPointers ahead) {
    const auto rows = generate<4>([&](int key) { return keys[key]; });
    Accumulator<kRowCount, 4> total;
    const auto add_columns = [&](int64_t column, auto... count) FOVEAL_INLINED {
      if (kLoadElements<T> * kSize<T> % kCacheLine == 0 || column * kSize<T> % kCacheLine == 0) {
        unroll<4>([&](auto key) FOVEAL_INLINED { fetch_ahead(ahead[key()], column * kSize<T>); });
      }
      const auto loaded = generate<4>(
          [&](int key) { return load_operands<T>(rows[key] + column * kSize<T>, count...); });
      FOVEAL_UNROLL
      for (int part = 0; part < kLoadOperands<T>; ++part, queries += kRowCount) {
        total.add([&](int row) { return queries[row]; },
                  generate<4>([&](int key) { return loaded[key][part]; }));
      }
    };
    int64_t column = 0;
    for (; column + kLoadElements<T> <= size; column += kLoadElements<T>) add_columns(column);
    if (column < size) add_columns(column, size - column);
    return total.sums();
  }

  /// Lanes run along the features here, so kLanes dots share one tree of shuffles and sums.
  template <class T, int kRowCount>
  [[gnu::noinline]] static void score_keys(Matrix<Element> queries, const TileRows& keys,
                                           Range span, Matrix<float> scores, bool add,
                                           RowPointers ahead) {
    const int64_t size = keys.size;
    Operand arranged[kRowCount * kMaxHeadSize / kOperandElements];
    arrange<T, kRowCount>(queries, size, arranged);
    for (int64_t place = span.begin; place < span.end; place += kLanes) {
      Sums<kRowCount, kBlocks> fours;
      for (int block = 0; block < kBlocks; ++block) {
        const auto sums = dot_four<T, kRowCount>(arranged, &keys.rows[place + 4 * block], size,
                                                 &ahead[place + 4 * block]);
        FOVEAL_UNROLL
        for (int row = 0; row < kRowCount; ++row) fours[row][block] = sum_within_blocks(sums[row]);
      }
      const auto totals =
          generate<kRowCount>([&](int row) { return std::array{sum_across_blocks(fours[row])}; });
      store_sums(totals, scores.data + place, scores.stride, add);
    }
  }

  /// Over the columns of kLoads loads or, given a count, of part of one.
  template <class T, int kRowCount, int kLoads, class... Count>
  [[gnu::noinline]] static void add_values(Matrix<Element> weights, const TileRows& values,
                                           Range span, int64_t column, Matrix<float> states,
                                           RowPointers ahead, Count... count) {
    constexpr int kLoadStrips = kLoadElements<T> / kLanes;
    constexpr int kStrips = kLoads * kLoadStrips;
    const auto load_step = [&](int64_t step) FOVEAL_INLINED {
      constexpr int kLines = ceil_div(kStrips * kLanes * kSize<T>, kCacheLine);
      unroll<kPack * kLines>([&](auto index) FOVEAL_INLINED {
        fetch_ahead(ahead[span.begin + step * kPack + index() / kLines],
                    column * kSize<T> + index() % kLines * kCacheLine);
      });
      const auto loaded = generate<kLoads>([&](int part) {
        return load_value_step<T>(values, span.begin + step * kPack,
                                  column + part * kLoadElements<T>, count...);
      });
      return generate<kStrips>(
          [&](int strip) { return loaded[strip / kLoadStrips][strip % kLoadStrips]; });
    };
    const auto sums = multiply<kRowCount, kStrips>(weights.data + span.begin, weights.stride,
                                                   span.size() / kPack, load_step);
    const auto in_order = generate<kRowCount>([&](int row) {
      return generate<kStrips>([&](int strip) {
        if constexpr (kUnzips<T>)
          return zip(sums[row][strip & ~1], sums[row][strip | 1])[strip & 1];
        return sums[row][strip];
      });
    });
    store_sums(in_order, states.data + column, states.stride, true);
  }

  RowList list_;
  RowsAhead ahead_, later_heads_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
