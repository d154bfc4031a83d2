// The products for a few rows, which read keys and values where they lie: packing a tile would
// cost more than multiplying by it.
#pragma once

#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/operands.hpp"
#include "backends/cpu/attention/prefetch.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class DirectProducts {
 public:
  static constexpr int kRows = kTileStrips == 4 ? 4 : 2;
  static constexpr int64_t kMostRows = 8;  // in a request

  explicit DirectProducts(const Heads& heads) : heads_(heads) {}

  static int64_t tile_keys() { return kFewRowsTileKeys; }

  /// How many pairs of prefetches a whole tile issues, for so many groups of rows.
  int64_t prefetches(int64_t groups) const {
    const int64_t key_loads = ceil_div(heads_.head_size + heads_.rope_size, kOperandElements);
    const int64_t value_loads = ceil_div(heads_.value_size, kOperandElements);
    return groups * tile_keys() * (2 * key_loads + prefetches_for(4) * value_loads) / 4;
  }

  void prepare(const Operands& operands, Range /*span*/, Prefetcher& /*prefetcher*/) {
    operands_ = &operands;
  }

  void score(Matrix<Element> queries, int64_t rows, Range span, Matrix<float> scores,
             Prefetcher& prefetcher) const {
    const auto score_part = [&](const TileRows& keys, int64_t column) {
      with_storage(keys.dtype, [&]<class T>(T) {
        with_constant<kRows>(rows, [&]<int kRowCount>(Constant<kRowCount>) {
          score_keys<T, kRowCount>(queries.from(0, column), keys, span, scores, column > 0,
                                   prefetcher);
        });
      });
    };
    score_part(operands_->keys, 0);
    if (heads_.rope_size > 0) score_part(operands_->rope_keys, rope_column(heads_));
  }

  void accumulate(Matrix<Element> weights, int64_t rows, Range span, Matrix<float> states,
                  Prefetcher& prefetcher) const {
    const TileRows& values = operands_->values;
    with_storage(values.dtype, [&]<class T>(T) {
      with_constant<kRows>(rows, [&]<int kRowCount>(Constant<kRowCount>) {
        for (int64_t column = 0; column < values.size; column += 4 * kLanes) {
          const int64_t loads = ceil_div(values.size - column, kOperandElements);
          with_constant<4 / kPack>(loads, [&]<int kLoads>(Constant<kLoads>) {
            add_values<T, kRowCount, kLoads>(weights, values, span, column, states, prefetcher);
          });
        }
      });
    });
  }

 private:
  static constexpr int prefetches_for(int operands) { return ceil_div(operands * kLanes, 32); }

  /// Two keys at once, rather than more, keeps the reads nearly in the order of memory.
  template <class T, int kRowCount>
  FOVEAL_INLINE static Sums<kRowCount, 2> dot_pair(Matrix<Element> queries,
                                                   const std::byte* const* keys, int64_t size,
                                                   Prefetcher& ahead) {
    const std::array rows{keys[0], keys[1]};
    Accumulator<kRowCount, 2> total;
    const auto add_columns = [&](int64_t column, auto... count) __attribute__((always_inline)) {
      ahead.step<1>();
      const auto pair = generate<2>(
          [&](int key) { return load_operand<T>(rows[key] + column * kSize<T>, count...); });
      total.add([&](int row) { return load_operand<Element>(queries[row] + column, count...); },
                pair);
    };
    int64_t column = 0;
    for (; column + kOperandElements <= size; column += kOperandElements) add_columns(column);
    if (column < size) add_columns(column, size - column);
    return total.sums();
  }

  /// Lanes run along the features here, so kLanes dots share one tree of shuffles and sums.
  template <class T, int kRowCount>
  [[gnu::noinline]] static void score_keys(Matrix<Element> queries, const TileRows& keys,
                                           Range span, Matrix<float> scores, bool add,
                                           Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    const int64_t size = keys.size;
    for (int64_t place = span.begin; place < span.end; place += kLanes) {
      Sums<kRowCount, kBlocks> fours;
      for (int block = 0; block < kBlocks; ++block) {
        Sums<kRowCount, 4> sums;
        FOVEAL_UNROLL
        for (int key = 0; key < 4; key += 2) {
          const auto pair =
              dot_pair<T, kRowCount>(queries, &keys.rows[place + 4 * block + key], size, ahead);
          FOVEAL_UNROLL
          for (int row = 0; row < kRowCount; ++row) {
            sums[row][key] = pair[row][0];
            sums[row][key + 1] = pair[row][1];
          }
        }
        FOVEAL_UNROLL
        for (int row = 0; row < kRowCount; ++row) fours[row][block] = sum_within_blocks(sums[row]);
      }
      const auto totals =
          generate<kRowCount>([&](int row) { return std::array{sum_across_blocks(fours[row])}; });
      store_sums(totals, scores.data + place, scores.stride, add);
    }
    prefetcher = ahead;
  }

  template <class T, int kRowCount, int kLoads>
  [[gnu::noinline]] static void add_values(Matrix<Element> weights, const TileRows& values,
                                           Range span, int64_t column, Matrix<float> states,
                                           Prefetcher& prefetcher) {
    constexpr int kStrips = kLoads * kPack;
    Prefetcher ahead = prefetcher;
    const int64_t last = column + (kLoads - 1) * kOperandElements;
    const int64_t last_count = values.size - last;
    const auto load_step = [&](int64_t step) __attribute__((always_inline)) {
      ahead.step<prefetches_for(kStrips)>();
      const int64_t place = span.begin + step * kPack;
      std::array<Operand, kStrips> strips;
      FOVEAL_UNROLL
      for (int part = 0; part < kLoads; ++part) {
        const auto loaded =
            part + 1 < kLoads ? load_value_step<T>(values, place, column + part * kOperandElements)
                              : load_value_step<T>(values, place, last, last_count);
        FOVEAL_UNROLL
        for (int strip = 0; strip < kPack; ++strip) strips[part * kPack + strip] = loaded[strip];
      }
      return strips;
    };
    const auto sums = multiply<kRowCount, kStrips>(weights.data + span.begin, weights.stride,
                                                   span.size() / kPack, load_step);
    prefetcher = ahead;
    store_sums(sums, states.data + column, states.stride, true);
  }

  const Heads& heads_;
  const Operands* operands_ = nullptr;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
