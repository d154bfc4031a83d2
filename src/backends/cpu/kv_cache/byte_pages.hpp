// Pages of 8-bit integers, with a scale for each token. A Hadamard rotation first spreads each
// vector's outliers over its features: queries turn with the keys, and outputs are turned back.
// Queries and weights are rounded too, so that both GEMMs are integer dots.
#pragma once

#include "backends/cpu/kv_cache/page_reader.hpp"
#include "backends/cpu/simd/bytes.hpp"
#include "backends/cpu/simd/hadamard.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

template <class Put>
FOVEAL_INLINE Rounding round_head(HeadBuffer& x, int64_t size, const Put& put) {
  hadamard(x.data(), size, x.data());
  return round_to_bytes(x.data(), size, put);
}

struct BytePages : PageLayout<uint32_t, 4> {
  /// A query is the scale and the sum of the levels of each part, then the cells of each.
  using Query = uint32_t;
  static constexpr int64_t kQueryHeader = 4;

  explicit BytePages(const KvCacheShape& shape) : PageLayout(shape, true) {}

  int64_t query_stride() const {
    return kQueryHeader + steps[0] + steps[1] + std::max(kLanes / 4, kBlockSteps);
  }

  void put_query(HeadBuffer& x, int part, uint32_t* query) const {
    uint32_t* cells = query + kQueryHeader + part * steps[0];
    const Rounding rounding = round_head(
        x, sizes[part], [&](int64_t index, Int levels) { store_bytes(cells + index / 4, levels); });
    const float sum = std::isnan(rounding.sum) ? 0 : rounding.sum;
    query[2 * part] = bit_cast<uint32_t>(rounding.scale);
    query[2 * part + 1] = static_cast<int32_t>(sum);
  }

  void put_key(HeadBuffer& x, std::byte* page, int part, int64_t place) const {
    uint32_t cells[kMaxHeadSize / 4];
    key_scales(page, part)[place] = round_head(x, sizes[part], [&](int64_t index, Int levels) {
                                      store_bytes(cells + index / 4, levels + kByteBias);
                                    }).scale;
    const Matrix<uint32_t> out = keys(page, part).from(0, place);
    for (int64_t step = 0; step < steps[part]; ++step) *out[step] = cells[step];
  }

  void get_key(std::byte* page, int part, int64_t place, HeadBuffer& out) const {
    uint32_t cells[kMaxHeadSize / 4] = {};
    const Matrix<uint32_t> column = keys(page, part).from(0, place);
    for (int64_t step = 0; step < steps[part]; ++step) cells[step] = *column[step];
    for (int64_t index = 0; index < sizes[part]; index += kLanes) {
      const Int levels = signed_byte(load_bytes(cells + index / 4) - kByteBias, 0);
      store(&out[index], to_float(levels) * key_scales(page, part)[place]);
    }
    hadamard(out.data(), sizes[part], out.data());
  }

  void put_value(HeadBuffer& x, std::byte* page, int64_t place) const {
    value_scales(page)[place] = round_head(x, value_size, [&](int64_t feature, Int levels) {
                                  insert_elements<4>(panel(values(page), feature)[place / 4],
                                                     bit_cast<Words>(levels & 0xff), place % 4);
                                }).scale;
  }

  void transpose(std::byte* page, uint32_t* out, Prefetcher& prefetcher) const {
    transpose_keys(*this, page, out, prefetcher, [](const uint32_t* cells) {
      return add_to_bytes(load_whole<Words>(cells), -kByteBias);
    });
  }

  static void restore(float* state, int64_t size) { hadamard(state, size, state); }

  template <class Count>
  FOVEAL_INLINE void score(Matrix<uint32_t> queries, Count rows, std::byte* page,
                           Matrix<float> scores, Prefetcher& prefetcher) {
    for (int part = 0; part < parts; ++part) {
      const float* scales = key_scales(page, part);
      multiply<true>(
          queries.from(0, kQueryHeader + part * steps[0]), rows, keys(page, part), {0, steps[part]},
          prefetcher, [&](int row) { return -kByteBias * level_sum(queries[row], part); },
          [&](int row, int64_t token, Float dot) FOVEAL_INLINED {
            put_scores(dot * load(scales + token), queries[row], part, scores[row] + token);
          });
    }
  }

  template <class Count>
  FOVEAL_INLINE void accumulate(Matrix<float> weights, Count rows, std::byte* page,
                                uint32_t* transposed, Range seen, Matrix<float> states,
                                Prefetcher& prefetcher) {
    alignas(Words) uint32_t cells[kGroupRows][kPageSize / 4];
    float scales[kGroupRows];
    for (int row = 0; row < rows; ++row) {
      scales[row] = round_weights(weights[row], value_scales(page), cells[row]);
    }
    const Range some = Range{seen.begin / 4, ceil_div(seen.end, 4)}.widen_to(kBlockSteps);
    for (int64_t first = 0; first < value_strips * kLanes; first += kPanelFeatures) {
      multiply<false>(
          {cells[0], kPageSize / 4}, rows, panel(latent ? transposed : values(page), first), some,
          prefetcher, [](int) { return Int{}; },
          [&](int row, int64_t feature, Float dot) FOVEAL_INLINED {
            float* place = states[row] + first + feature;
            store(place, fma(dot, splat(scales[row]), load(place)));
          });
    }
  }

  FOVEAL_INLINE static Int level_sum(const uint32_t* query, int part) {
    return bit_cast<Int>(splat_word(query + 2 * part + 1));
  }

  FOVEAL_INLINE static void put_scores(Float dots, const uint32_t* query, int part, float* scores) {
    const Float score = dots * bit_cast<float>(query[2 * part]);
    store(scores, part == 0 ? score : score + load(scores));
  }

  /// Folds the values' scales in, apart from those of hidden keys, which may be stale.
  FOVEAL_INLINE static float round_weights(const float* weights, const float* scales,
                                           uint32_t* cells) {
    constexpr float kLevels = 127 + kByteBias;
    Float sizes{};
    Float poison{};
    const auto scaled = generate<kPageSize / kLanes>([&](int index) {
      const Float weight = load(weights + index * kLanes);
      const Float product = weight > 0 ? weight * load(scales + index * kLanes) : Float{};
      sizes = max(sizes, product);
      poison = fma(product, Float{}, poison);
      return product;
    });
    const float largest = max_lanes(poison == 0 ? sizes : splat(kInfinity));
    const Float factor = stretch(splat(largest), kLevels);
    FOVEAL_UNROLL
    for (int index = 0; index < kPageSize / kLanes; ++index) {
      store_bytes(cells + index * kLanes / 4, to_nearest_int(scaled[index] * factor));
    }
    return largest * (1 / kLevels);
  }

 private:
  /// Calls visit(row, column, start(row) + left . right), for each vector of the right's columns.
#ifdef FOVEAL_MATRIX_UNIT
  template <bool kRightBiased, class Start, class Visitor>
  FOVEAL_INLINE void multiply(Matrix<uint32_t> left, int64_t rows, Matrix<uint32_t> right,
                              Range some, Prefetcher& prefetcher, const Start& start,
                              const Visitor& visit) {
    using enum amx::Product;
    static_assert(kPageSize <= kPanelFeatures);
    alignas(Int) int32_t dots[kGroupRows][kPanelFeatures];
    multiply_cells<kRightBiased ? kSignedByUnsigned : kUnsignedBySigned>(
        unit_, left, rows, right, some, Matrix<int32_t>{dots[0], kPanelFeatures}, false,
        prefetcher);
    for (int row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < right.stride; column += kLanes) {
        visit(row, column, to_float(load_whole<Int>(dots[row] + column) + start(row)));
      }
    }
  }

  MatrixUnit unit_;
#else
  template <bool kRightBiased, int kRows, class Start, class Visitor>
  FOVEAL_INLINE static void multiply(Matrix<uint32_t> left, Constant<kRows> /*rows*/,
                                     Matrix<uint32_t> right, Range some, Prefetcher& prefetcher,
                                     const Start& start, const Visitor& visit) {
    for_each_tile_of_strips(
        right.stride / kLanes, [&]<int kStrips>(int64_t column, Constant<kStrips>) FOVEAL_INLINED {
          ByteAccumulator<kRows, kStrips> dots(start);
          Prefetcher ahead = prefetcher;
          int64_t step = some.begin;
          do {
            ahead.step();
            const auto factor = [&](int row) { return splat_word(left[row] + step); };
            const auto strips = generate<kStrips>([&](int strip) {
              return load_whole<Words>(right[step] + column + strip * kLanes);
            });
            if constexpr (kRightBiased) {
              dots.add(factor, strips);
            } else {
              dots.add_unsigned(factor, strips);
            }
          } while (++step < some.end);
          prefetcher = ahead;
          dots.for_each([&](auto row, auto strip, Int dot) FOVEAL_INLINED {
            visit(row(), column + strip() * kLanes, to_float(dot));
          });
        });
  }
#endif
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
