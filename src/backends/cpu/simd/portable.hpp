// Any processor: whatever the compiler makes of 128-bit vectors.
#pragma once

#include "backends/cpu/simd/built_power.hpp"
#include "backends/cpu/simd/copied_prefix.hpp"
#include "backends/cpu/simd/narrow_float.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kTileRows = 4;
inline constexpr int kTileStrips = 2;

FOVEAL_INLINE Float fma(Float a, Float b, Float c) { return a * b + c; }
FOVEAL_INLINE Float max(Float a, Float b) { return a > b ? a : b; }
FOVEAL_INLINE Float min(Float a, Float b) { return a < b ? a : b; }
FOVEAL_INLINE Float floor(Float x) {
  const Float nearest = (x + 0x1.8p23F) - 0x1.8p23F;  // for the small numbers that it is given
  return nearest > x ? nearest - 1 : nearest;
}
FOVEAL_INLINE bool any_greater(Float a, Float b) {
  const Int greater = a > b;
  return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
}

FOVEAL_INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }
FOVEAL_INLINE Halves widen(Bytes bytes) { return __builtin_convertvector(bytes, Halves); }

FOVEAL_INLINE Float from_float16(Halves halves) {
  const auto bits = bit_cast<Int>(widen(halves));
  const Int magnitude = bits & 0x7fff;
  const Int normal = (magnitude << 13) + (112 << 23);
  const auto subnormal = bit_cast<Int>(__builtin_convertvector(magnitude, Float) * 0x1p-24F);
  const Int finite = magnitude < 0x400 ? subnormal : normal;
  const Int special = (magnitude >= 0x7c00) & 0x7f800000;
  return bit_cast<Float>(bit_cast<Words>(finite | special) |
                         (bit_cast<Words>(bits & 0x8000) << 16));
}
FOVEAL_INLINE Halves to_float16(Float value) {
  return __builtin_convertvector(narrow_float<5, 10>(value, 65536), Halves);  // 65536 is infinity
}

inline constexpr int kByteBias = 0;

FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  const auto odd = [](Words bytes) { return bit_cast<Pairs>(bytes) >> 8; };
  const auto pairs = bit_cast<Words>(odd(a) * odd(b) + odd(a << 8) * odd(b << 8));
  return sum + (bit_cast<Int>(pairs) >> 16) + (bit_cast<Int>(pairs << 16) >> 16);
}
[[gnu::noinline]] inline Words look_up(const int8_t* table, Words bytes) {
  auto found = bit_cast<Quads>(bytes);
  for (int index = 0; index < 4 * kLanes; ++index) found[index] = table[found[index]];
  return bit_cast<Words>(found);
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
