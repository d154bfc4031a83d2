#pragma once

#include <immintrin.h>

#include "backends/cpu/simd/built_power.hpp"
#include "backends/cpu/simd/copied_prefix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kTileRows = 6;
inline constexpr int kTileStrips = 2;

FOVEAL_INLINE Float fma(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
FOVEAL_INLINE Float max(Float a, Float b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE Float min(Float a, Float b) { return _mm256_min_ps(a, b); }
FOVEAL_INLINE Float floor(Float x) { return _mm256_floor_ps(x); }
FOVEAL_INLINE bool any_greater(Float a, Float b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)) != 0;
}

FOVEAL_INLINE Words widen(Halves halves) {
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
}
FOVEAL_INLINE Halves widen(Bytes bytes) {
  return bit_cast<Halves>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
}

FOVEAL_INLINE Float from_float16(Halves halves) {
  return _mm256_cvtph_ps(bit_cast<__m128i>(halves));
}
FOVEAL_INLINE Halves to_float16(Float value) {
  return bit_cast<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef FOVEAL_BYTE_DOT
inline constexpr int kByteBias = 128;

FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  return bit_cast<Int>(
      _mm256_dpbusd_avx_epi32(bit_cast<__m256i>(sum), bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
}
#else
#define FOVEAL_BYTE_PAIRS
inline constexpr int kByteBias = 0;

FOVEAL_INLINE Pairs multiply_pairs(Words a, Words b) {
  return bit_cast<Pairs>(_mm256_maddubs_epi16(bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
}
FOVEAL_INLINE Int sum_pairs(Pairs pairs) {
  return bit_cast<Int>(_mm256_madd_epi16(bit_cast<__m256i>(pairs), _mm256_set1_epi16(1)));
}

/// With the sign of a moved to b, no pair of products saturates.
FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  const auto bytes = bit_cast<__m256i>(a);
  const auto turned = bit_cast<Words>(_mm256_sign_epi8(bit_cast<__m256i>(b), bytes));
  const auto sizes = bit_cast<Words>(_mm256_abs_epi8(bytes));
  return in_register(sum + sum_pairs(multiply_pairs(sizes, turned)));
}
#endif

FOVEAL_INLINE Words look_up(const int8_t* table, Words bytes) {
  return bit_cast<Words>(_mm256_shuffle_epi8(
      _mm256_broadcastsi128_si256(load_whole<__m128i>(table)), bit_cast<__m256i>(bytes)));
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
