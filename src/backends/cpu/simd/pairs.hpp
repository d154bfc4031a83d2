// The dot of 16-bit integers, of which a lane holds two. On x86 it is up to twice as fast as FMA.
#pragma once

#include "backends/cpu/simd/primitives.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// With AVX-512 alone, its two instructions take the ports of two FMAs.
#if defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
inline constexpr bool kPairsBeatFloats = true;
#else
inline constexpr bool kPairsBeatFloats = false;
#endif

/// sum + a . b, modulo 2^32.
FOVEAL_INLINE Words dot_pairs(Words sum, Words a, Words b) {
#if FOVEAL_LANES == 16 && defined(FOVEAL_BYTE_DOT)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // as in dot_bytes
  return sum;
#elif FOVEAL_LANES == 8 && defined(FOVEAL_BYTE_DOT)
  return bit_cast<Words>(
      _mm256_dpwssd_avx_epi32(bit_cast<__m256i>(sum), bit_cast<__m256i>(a), bit_cast<__m256i>(b)));
#elif FOVEAL_LANES == 8
  Words products;  // with intrinsics, GCC spills a sum of the tile
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  const auto high = [](Words pairs) { return bit_cast<Words>(bit_cast<Int>(pairs) >> 16); };
  return sum + high(a) * high(b) + high(a << 16) * high(b << 16);
#endif
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
