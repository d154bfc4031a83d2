#pragma once

#include <arm_neon.h>

#include "backends/cpu/simd/built_power.hpp"
#include "backends/cpu/simd/copied_prefix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kTileRows = 6;
inline constexpr int kTileStrips = 4;

FOVEAL_INLINE Float fma(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
FOVEAL_INLINE Float max(Float a, Float b) { return vmaxq_f32(a, b); }
FOVEAL_INLINE Float min(Float a, Float b) { return vminq_f32(a, b); }
FOVEAL_INLINE Float floor(Float x) { return vrndmq_f32(x); }
FOVEAL_INLINE bool any_greater(Float a, Float b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

FOVEAL_INLINE Words widen(Halves halves) { return vmovl_u16(halves); }
FOVEAL_INLINE Halves widen(Bytes bytes) {
  return vget_low_u16(vmovl_u8(vcreate_u8(bit_cast<uint32_t>(bytes))));
}

FOVEAL_INLINE Float from_float16(Halves halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}
FOVEAL_INLINE Halves to_float16(Float value) { return vreinterpret_u16_f16(vcvt_f16_f32(value)); }

inline constexpr int kByteBias = 0;

FOVEAL_INLINE Int dot_bytes(Int sum, Words a, Words b) {
  const int8x16_t left = vreinterpretq_s8_u32(a);
  const int8x16_t right = vreinterpretq_s8_u32(b);
#ifdef FOVEAL_BYTE_DOT
  return vdotq_s32(sum, left, right);
#else
  return vpadalq_s16(
      sum, vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
#endif
}
FOVEAL_INLINE Words look_up(const int8_t* table, Words bytes) {
  return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(bytes)));
}

#if defined(FOVEAL_MMLA) && defined(FOVEAL_BYTE_DOT)
FOVEAL_INLINE Int mmla(Int sums, Words rows, Words columns) {
  return vmmlaq_s32(sums, vreinterpretq_s8_u32(rows), vreinterpretq_s8_u32(columns));
}
#endif

#ifdef FOVEAL_BFLOAT16_DOT
FOVEAL_INLINE Float mmla(Float sums, Words rows, Words columns) {
  return vbfmmlaq_f32(sums, vreinterpretq_bf16_u32(rows), vreinterpretq_bf16_u32(columns));
}
FOVEAL_INLINE Float dot_bfloat16(Float sum, Float a, Float b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}
FOVEAL_INLINE Float pack_bfloat16(Float low, Float high) {
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
}
#endif

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
