// One head of a page, in the order in which the dot instruction reads it. A cell is what one lane
// multiplies: kPack consecutive elements of the sum.
//
//   keys     for each part, [step of kPack features][token]
//   values   for each panel of 64 features, [step of kPack tokens][feature]; a latent has none
//   scales   of 8-bit integers: [part of the key, or the values][token]
#pragma once

#include <algorithm>

#include "backends/cpu/attention/prefetch.hpp"
#include "backends/cpu/kv_cache/kernels.hpp"
#include "backends/cpu/simd/matrix.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int64_t kPanelFeatures = 64;

/// Room for a head of the largest size, and the zeros that pad it.
struct alignas(64) HeadBuffer : std::array<float, kMaxHeadSize + kPanelFeatures> {};

template <class CellType, int kCellElements>
struct PageLayout {
  using Cell = CellType;
  static constexpr int kPack = kCellElements;

  PageLayout(const KvCacheShape& shape, bool scaled)
      : sizes{shape.heads.head_size, shape.heads.rope_size},
        steps{ceil_div(sizes[0], kPack), ceil_div(sizes[1], kPack)},
        parts(sizes[1] > 0 ? 2 : 1),
        value_size(shape.heads.value_size),
        value_strips(ceil_div(value_size, kLanes)),
        latent(shape.latent),
        values_at(kSize<Cell> * (steps[0] + steps[1]) * kPageSize),
        scales_at(values_at + (latent ? 0 : kSize<Cell> * value_cells())),
        bytes(scales_at + (scaled ? (parts + (latent ? 0 : 1)) * kPageSize * kSize<float> : 0)),
        heads(shape.heads.kv_heads) {}

  int64_t value_cells() const { return value_strips * kLanes * kPageSize / kPack; }

  std::byte* page(const KvCache& cache, int64_t number, int64_t head) const {
    return static_cast<std::byte*>(cache.pages.data) + (number * heads + head) * bytes;
  }
  Matrix<Cell> keys(std::byte* page, int part) const {
    return {reinterpret_cast<Cell*>(page) + part * steps[0] * kPageSize, kPageSize};
  }
  Cell* values(std::byte* page) const { return reinterpret_cast<Cell*>(page + values_at); }
  /// From `feature` to the end of its panel.
  template <class AnyCell>
  Matrix<AnyCell> panel(AnyCell* values, int64_t feature) const {
    const int64_t first = feature & -kPanelFeatures;
    return {values + first * (kPageSize / kPack) + (feature - first),
            std::min(kPanelFeatures, value_strips * kLanes - first)};
  }
  float* key_scales(std::byte* page, int part) const {
    return reinterpret_cast<float*>(page + scales_at) + part * kPageSize;
  }
  float* value_scales(std::byte* page) const { return key_scales(page, latent ? 0 : parts); }

  std::array<int64_t, 2> sizes, steps;
  int parts;
  int64_t value_size, value_strips;
  bool latent;
  int64_t values_at, scales_at, bytes;
  int64_t heads;
};

/// Calls visit(first feature, Constant<strips>) for each register tile. The last go one by one.
template <class Visitor>
FOVEAL_INLINE void for_each_tile_of_strips(int64_t strips, const Visitor& visit) {
  int64_t strip = 0;
  for (; strip + kTileStrips <= strips; strip += kTileStrips) {
    visit(strip * kLanes, Constant<kTileStrips>{});
  }
  for (; strip < strips; ++strip) visit(strip * kLanes, Constant<1>{});
}

#ifdef FOVEAL_MATRIX_UNIT
/// left . cells, over one panel of values or the keys of a page.
template <amx::Product kProduct, class Left, class Sum>
[[gnu::noinline]] void multiply_cells(MatrixUnit& unit, Matrix<Left> left, int64_t rows,
                                      Matrix<uint32_t> cells, Range steps, Matrix<Sum> out,
                                      bool add, Prefetcher& prefetcher) {
  const int64_t strips = cells.stride / kLanes;
  Prefetcher ahead = prefetcher;
  unit.multiply<kProduct>(left, rows, {reinterpret_cast<const Operand*>(cells.data), 1, strips},
                          strips, steps, out, add,
                          [&](int loads) FOVEAL_INLINED { ahead.burst(loads / kTileStrips); });
  prefetcher = ahead;
}
#endif

/// Puts element `place` of each lane of `cells`, and zeroes the later ones, which may be stale.
template <int kPack>
FOVEAL_INLINE void insert_elements(uint32_t* cells, Words elements, int64_t place) {
  const int shift = 32 / kPack * static_cast<int>(place);
  const Words earlier = load_whole<Words>(cells) & ((1U << shift) - 1);
  store(cells, bit_cast<Float>(earlier | elements << shift));
}

/// Within each kPack lanes, swaps the lane and the element within the lane.
template <int kPack>
struct TransposeCells {
  static constexpr int source(int byte) {
    constexpr int kWidth = 4 / kPack;
    const int lane = byte / 4;
    return (lane / kPack * kPack + byte % 4 / kWidth) * 4 + lane % kPack * kWidth + byte % kWidth;
  }
};

/// Lays the first part of a latent page's keys out as values. load(cells) gives one vector.
template <class Layout, class Load>
void transpose_keys(const Layout& layout, std::byte* page, uint32_t* values, Prefetcher& prefetcher,
                    const Load& load) {
  constexpr int kPack = Layout::kPack;
  constexpr int kCount = kLanes / kPack;
  const auto keys = layout.keys(page, 0);
  Prefetcher ahead = prefetcher;
  for (int64_t strip = 0; strip < layout.value_strips; ++strip) {
    const Matrix<uint32_t> out = layout.panel(values, strip * kLanes);
    for (int64_t token = 0; token < kPageSize; token += kLanes) {
      ahead.step(kCount / 4 + 1);
      auto square = generate<kCount>([&](int index) FOVEAL_INLINED {
        const int64_t step = std::min(strip * kCount + index, layout.steps[0] - 1);
        const auto cells = bit_cast<Quads>(load(keys[step] + token));
        return bit_cast<Float>(shuffle<TransposeCells<kPack>>(cells, cells));
      });
      unroll<std::countr_zero<unsigned>(kCount)>([&](auto) FOVEAL_INLINED {
        square = generate<kCount>([&](int index) FOVEAL_INLINED {
          const Float* pair = &square[2 * index % kCount];
          return 2 * index < kCount ? shuffle<Unzip<0, kPack>>(pair[0], pair[1])
                                    : shuffle<Unzip<1, kPack>>(pair[0], pair[1]);
        });
      });
      FOVEAL_UNROLL
      for (int index = 0; index < kCount; ++index) store(out[token / kPack + index], square[index]);
    }
  }
  prefetcher = ahead;
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
