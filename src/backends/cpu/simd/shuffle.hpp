// Moving lanes about. A block is 128 bits: shuffles within blocks are the cheapest everywhere.
#pragma once

#include <array>
#include <utility>

#include "backends/cpu/simd/primitives.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kBlocks = kLanes / 4;

template <class Pattern, class Vector, int... kLane>
FOVEAL_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pattern::source(kLane)...});
#endif
}

/// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class Vector>
FOVEAL_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>());
}

/// Within each kSpan lanes, runs of kRun lanes from the low or high half of a and b, in turn.
template <int kHalf, int kRun, int kSpan = 4, int kCount = kLanes>
struct Zip {
  static constexpr int source(int lane) {
    const int run = lane % kSpan / kRun;
    return run % 2 * kCount + lane / kSpan * kSpan + kHalf * kSpan / 2 + run / 2 * kRun +
           lane % kRun;
  }
};

/// The even or odd runs of kRun lanes.
template <int kParity, int kRun>
struct Unzip {
  static constexpr int source(int lane) { return (lane / kRun * 2 + kParity) * kRun + lane % kRun; }
};

FOVEAL_INLINE std::array<Float, 2> zip(Float even, Float odd) {
  return {shuffle<Zip<0, 1, kLanes>>(even, odd), shuffle<Zip<1, 1, kLanes>>(even, odd)};
}
FOVEAL_INLINE std::array<Float, 2> unzip(Float low, Float high) {
  return {shuffle<Unzip<0, 1>>(low, high), shuffle<Unzip<1, 1>>(low, high)};
}

FOVEAL_INLINE void transpose(std::array<Float, kLanes>& rows) {
  std::array<std::array<Float, kBlocks>, 4> columns;  // [column within a block][group of 4 rows]
  FOVEAL_UNROLL
  for (int group = 0; group < kBlocks; ++group) {
    const Float* four = &rows[4 * group];
    const Float low01 = shuffle<Zip<0, 1>>(four[0], four[1]);
    const Float high01 = shuffle<Zip<1, 1>>(four[0], four[1]);
    const Float low23 = shuffle<Zip<0, 1>>(four[2], four[3]);
    const Float high23 = shuffle<Zip<1, 1>>(four[2], four[3]);
    columns[0][group] = shuffle<Zip<0, 2>>(low01, low23);
    columns[1][group] = shuffle<Zip<1, 2>>(low01, low23);
    columns[2][group] = shuffle<Zip<0, 2>>(high01, high23);
    columns[3][group] = shuffle<Zip<1, 2>>(high01, high23);
  }
  FOVEAL_UNROLL
  for (int column = 0; column < 4; ++column) {
    std::array<Float, kBlocks> blocks = columns[column];
    FOVEAL_UNROLL
    for (int round = 1; round < kBlocks; round *= 2) {
      const std::array<Float, kBlocks> old = blocks;
      FOVEAL_UNROLL
      for (int pair = 0; pair < kBlocks / 2; ++pair) {
        blocks[pair] = shuffle<Unzip<0, 4>>(old[2 * pair], old[2 * pair + 1]);
        blocks[pair + kBlocks / 2] = shuffle<Unzip<1, 4>>(old[2 * pair], old[2 * pair + 1]);
      }
    }
    FOVEAL_UNROLL
    for (int block = 0; block < kBlocks; ++block) rows[4 * block + column] = blocks[block];
  }
}

/// Lane i of each block is the sum of that block of four[i].
FOVEAL_INLINE Float sum_within_blocks(const std::array<Float, 4>& four) {
  const Float low = shuffle<Zip<0, 1>>(four[0], four[1]) + shuffle<Zip<1, 1>>(four[0], four[1]);
  const Float high = shuffle<Zip<0, 1>>(four[2], four[3]) + shuffle<Zip<1, 1>>(four[2], four[3]);
  return shuffle<Zip<0, 2>>(low, high) + shuffle<Zip<1, 2>>(low, high);
}

/// Block i is the sum of the blocks of vectors[i].
FOVEAL_INLINE Float sum_across_blocks(std::array<Float, kBlocks> vectors) {
  FOVEAL_UNROLL
  for (int count = kBlocks / 2; count > 0; count /= 2) {
    FOVEAL_UNROLL
    for (int pair = 0; pair < count; ++pair) {
      const Float a = vectors[2 * pair];
      const Float b = vectors[2 * pair + 1];
      vectors[pair] = shuffle<Unzip<0, 4>>(a, b) + shuffle<Unzip<1, 4>>(a, b);
    }
  }
  return vectors[0];
}

template <int kDistance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

template <int kDistance = kLanes / 2, class Combine>
FOVEAL_INLINE float reduce(Float value, Combine combine) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    return reduce<kDistance / 2>(combine(value, shuffle<Swap<kDistance>>(value, value)), combine);
  }
}

FOVEAL_INLINE float sum_lanes(Float value) {
  return reduce(value, [](Float a, Float b) { return a + b; });
}
FOVEAL_INLINE float max_lanes(Float value) {
  return reduce(value, [](Float a, Float b) { return max(a, b); });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
