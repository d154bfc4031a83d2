#pragma once

#include <immintrin.h>

#include "backends/cpu/simd/types.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kTileRows = 6;
inline constexpr int kTileStrips = 4;

FOVEAL_INLINE Float fma(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
FOVEAL_INLINE Float max(Float a, Float b) { return _mm512_max_ps(a, b); }
FOVEAL_INLINE Float min(Float a, Float b) { return _mm512_min_ps(a, b); }
FOVEAL_INLINE bool any_greater(Float a, Float b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0;
}

struct SplitPower {
  Float fraction;
  Float exponent;

  FOVEAL_INLINE Float scale(Float value) const { return _mm512_scalef_ps(value, exponent); }
};
FOVEAL_INLINE SplitPower split_power(Float x) {
  return {_mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC), x};
}

FOVEAL_INLINE uint64_t prefix_mask(int64_t bytes) {
  return _bzhi_u64(~uint64_t{0}, bytes < 0 ? 0 : bytes > 64 ? 64 : bytes);
}

template <class Vector>
FOVEAL_INLINE Vector load_prefix(const void* source, int64_t bytes) {
  if constexpr (sizeof(Vector) == 64) {
    return bit_cast<Vector>(_mm512_maskz_loadu_epi8(prefix_mask(bytes), source));
  } else if constexpr (sizeof(Vector) == 32) {
    return bit_cast<Vector>(_mm256_maskz_loadu_epi8(prefix_mask(bytes), source));
  } else {
    return bit_cast<Vector>(_mm_maskz_loadu_epi8(prefix_mask(bytes), source));
  }
}

template <class Vector>
FOVEAL_INLINE void store_prefix(void* destination, Vector vector, int64_t bytes) {
  if constexpr (sizeof(Vector) == 64) {
    _mm512_mask_storeu_epi8(destination, prefix_mask(bytes), bit_cast<__m512i>(vector));
  } else if constexpr (sizeof(Vector) == 32) {
    _mm256_mask_storeu_epi8(destination, prefix_mask(bytes), bit_cast<__m256i>(vector));
  } else {
    _mm_mask_storeu_epi8(destination, prefix_mask(bytes), bit_cast<__m128i>(vector));
  }
}

FOVEAL_INLINE Words widen(Halves halves) {
  return bit_cast<Words>(_mm512_cvtepu16_epi32(bit_cast<__m256i>(halves)));
}
FOVEAL_INLINE Halves widen(Bytes bytes) {
  return bit_cast<Halves>(_mm256_cvtepu8_epi16(bit_cast<__m128i>(bytes)));
}

FOVEAL_INLINE Float from_float16(Halves halves) {
  return _mm512_cvtph_ps(bit_cast<__m256i>(halves));
}
FOVEAL_INLINE Halves to_float16(Float value) {
  return bit_cast<Halves>(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef FOVEAL_BYTE_DOT
inline constexpr int kByteBias = 128;

FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  // With the intrinsic, GCC copies every sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
#define FOVEAL_BYTE_PAIRS
inline constexpr int kByteBias = 0;

FOVEAL_INLINE Pairs multiply_pairs(Words a, Words b) {
  return bit_cast<Pairs>(_mm512_maddubs_epi16(bit_cast<__m512i>(a), bit_cast<__m512i>(b)));
}
FOVEAL_INLINE Int sum_pairs(Pairs pairs) {
  return bit_cast<Int>(_mm512_madd_epi16(bit_cast<__m512i>(pairs), _mm512_set1_epi16(1)));
}

/// With the sign of a moved to b, no pair of products saturates.
FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  const auto bytes = bit_cast<__m512i>(a);
  const auto other = bit_cast<__m512i>(b);
  const auto turned =
      bit_cast<Words>(_mm512_mask_sub_epi8(other, _mm512_movepi8_mask(bytes), __m512i{}, other));
  const auto sizes = bit_cast<Words>(_mm512_abs_epi8(bytes));
  return in_register(sum + sum_pairs(multiply_pairs(sizes, turned)));
}
#endif

FOVEAL_INLINE Words look_up(const int8_t* table, Words bytes) {
  return bit_cast<Words>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_whole<__m128i>(table)),
                                             bit_cast<__m512i>(bytes)));
}

#ifdef FOVEAL_BFLOAT16_DOT
FOVEAL_INLINE Float dot_bfloat16(Float sum, Float a, Float b) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}
FOVEAL_INLINE Float pack_bfloat16(Float low, Float high) {
  return bit_cast<Float>(_mm512_cvtne2ps_pbh(high, low));
}
#endif

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
