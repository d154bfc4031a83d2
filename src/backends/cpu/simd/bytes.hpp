// Rounding to 8-bit integers, and the micro-kernel that multiplies them. As in dot.hpp, a lane
// holds consecutive elements of one column: here four.
#pragma once

#include "backends/cpu/simd/dot.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr uint32_t kEachByte = 0x01010101;

FOVEAL_INLINE Words splat_word(const void* source) {
  return Words{} + load_whole<uint32_t>(source);
}

FOVEAL_INLINE Words add_to_bytes(Words bytes, int amount) {
  using Unsigned = uint8_t __attribute__((vector_size(sizeof(Words))));
  return bit_cast<Words>(bit_cast<Unsigned>(bytes) + static_cast<uint8_t>(amount));
}

/// Byte `index` of each lane, with its sign.
FOVEAL_INLINE Int signed_byte(Words bytes, int index) {
  return bit_cast<Int>(bytes << (24 - 8 * index)) >> 24;
}

/// Stores the low byte of each lane.
FOVEAL_INLINE void store_bytes(void* destination, Int values) {
  const auto bytes = __builtin_convertvector(values, Bytes);
  std::memcpy(destination, &bytes, sizeof(bytes));
}

FOVEAL_INLINE Words load_bytes(const void* source) {
  return widen(widen(load_whole<Bytes>(source)));
}

/// The word at place(lane). Gather instructions are slower on AMD, and on Intel with the
/// microcode against Downfall.
template <class Place>
FOVEAL_INLINE Words gather(const Place& place) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) FOVEAL_INLINED {
    return Words{*place(kLane)...};
  }(std::make_integer_sequence<int, kLanes>());
}

/// What to multiply by so that `largest` becomes `levels`.
FOVEAL_INLINE Float stretch(Float largest, float levels) {
  return largest > 1e-30F ? levels / largest : Float{};
}

struct Rounding {
  float scale;  // NaN if any feature is not finite
  float sum;    // of the levels
};

/// Rounds whole vectors to 8 bits with one scale, and calls put(index, levels) for each.
template <class Put>
FOVEAL_INLINE Rounding round_to_bytes(const float* x, int64_t size, const Put& put) {
  Float sizes{};
  for (int64_t index = 0; index < size; index += kLanes) sizes = max(sizes, abs(load(x + index)));
  const float largest = max_lanes(sizes);
  const Float factor = stretch(splat(largest), 127);
  Float sums{};
  for (int64_t index = 0; index < size; index += kLanes) {
    const Float levels = load(x + index) * factor;
    sums += nearest(levels);
    put(index, to_nearest_int(levels));
  }
  const float sum = sum_lanes(sums);
  return {largest / 127 + sum * 0, sum};
}

/// Without a dot instruction, x86 sums products in 16 bits twice as fast as in 32. This is how many
/// steps of unsigned bytes up to `largest` fit such a sum, or 0 if there is nothing to gain.
constexpr int steps_in_pairs([[maybe_unused]] int largest) {
#ifdef FOVEAL_BYTE_PAIRS
  return static_cast<int>(std::bit_floor<unsigned>(INT16_MAX / (2 * 127 * largest)));
#else
  return 0;
#endif
}

template <int kRows, int kStrips>
class ByteAccumulator {
 public:
  /// Each row's sums begin at start(row).
  template <class Start>
  FOVEAL_INLINE explicit ByteAccumulator(const Start& start) {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip)
                                     FOVEAL_INLINED { sums_[row()][strip()] = start(row()); });
  }

  /// sums[row][strip] += left(row) . right[strip], where the right has the bias.
  template <class Left>
  FOVEAL_INLINE void add(const Left& left, const std::array<Words, kStrips>& right) {
    for_each_product(left, right, [&](auto row, auto strip, Words a, Words b) FOVEAL_INLINED {
      sums_[row()][strip()] = dot_bytes(sums_[row()][strip()], b, a);
    });
  }

  /// Likewise, for a left from 0 to 127 plus the bias, and a signed right.
  template <class Left>
  FOVEAL_INLINE void add_unsigned(const Left& left, const std::array<Words, kStrips>& right) {
    for_each_product(left, right, [&](auto row, auto strip, Words a, Words b) FOVEAL_INLINED {
      Int& sum = sums_[row()][strip()];
#ifdef FOVEAL_BYTE_PAIRS
      sum = in_register(sum + sum_pairs(multiply_pairs(a, b)));
#else
      sum = dot_bytes(sum, a, b);
#endif
    });
  }

#ifdef FOVEAL_BYTE_PAIRS
  /// Adds left(row, step) . right(step)[strip] for as many steps as steps_in_pairs() allows.
  template <int kSteps, class Left, class Right>
  FOVEAL_INLINE void add_in_pairs(int first, const Left& left, const Right& right) {
    Pairs pairs[kRows][kStrips];
    unroll<kSteps>([&](auto step) FOVEAL_INLINED {
      for_each_product([&](int row) { return left(row, first + step()); }, right(first + step()),
                       [&](auto row, auto strip, Words a, Words b) FOVEAL_INLINED {
                         Pairs& sum = pairs[row()][strip()];
                         sum = in_register((step() == 0 ? Pairs{} : sum) + multiply_pairs(b, a));
                       });
    });
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
      sums_[row()][strip()] += sum_pairs(pairs[row()][strip()]);
    });
  }
#endif

  /// Calls visit(row, strip, sum), with constants.
  template <class Visitor>
  FOVEAL_INLINE void for_each(const Visitor& visit) const {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip)
                                     FOVEAL_INLINED { visit(row, strip, sums_[row()][strip()]); });
  }

 private:
  template <class Left, class Visitor>
  FOVEAL_INLINE static void for_each_product(const Left& left,
                                             const std::array<Words, kStrips>& right,
                                             const Visitor& visit) {
    Words factor;
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
      if constexpr (strip() == 0) factor = left(row());
      visit(row, strip, factor, right[strip()]);
    });
  }

  Int sums_[kRows][kStrips];
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
