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

/// What to multiply by so that `largest` becomes `levels`.
FOVEAL_INLINE Float stretch(Float largest, float levels) {
  return largest > 1e-30F ? levels / largest : Float{};
}

template <int kRows, int kStrips>
class ByteAccumulator {
 public:
  /// Each row's sums begin at start(row).
  template <class Start>
  FOVEAL_INLINE explicit ByteAccumulator(const Start& start) {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) __attribute__((always_inline)) {
      sums_[row()][strip()] = start(row());
    });
  }

  /// sums[row][strip] += left(row) . right[strip]. The bias is on the right, or else on the left.
  template <bool kRightBiased = true, class Left>
  FOVEAL_INLINE void add(const Left& left, const std::array<Words, kStrips>& right) {
    Words factor;
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) __attribute__((always_inline)) {
      if constexpr (strip() == 0) factor = left(row());
      Int& sum = sums_[row()][strip()];
      sum = kRightBiased ? dot_bytes(sum, right[strip()], factor)
                         : dot_bytes(sum, factor, right[strip()]);
    });
  }

  /// Calls visit(row, strip, sum), with constants.
  template <class Visitor>
  FOVEAL_INLINE void for_each(const Visitor& visit) const {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) __attribute__((always_inline)) {
      visit(row, strip, to_float(sums_[row()][strip()]));
    });
  }

 private:
  Int sums_[kRows][kStrips];
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
