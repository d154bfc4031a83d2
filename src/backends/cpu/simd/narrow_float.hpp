// Rounding float32 to formats that no instruction writes.
#pragma once

#include "backends/cpu/simd/types.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Drops the low kBits bits, rounding to nearest even.
template <int kBits>
FOVEAL_INLINE Words round_off(Words bits) {
  return (bits + ((1U << (kBits - 1)) - 1) + ((bits >> kBits) & 1)) >> kBits;
}

/// Encodes sign, exponent and mantissa in the low bits. Magnitudes over `ceiling` become it.
template <int kExponentBits, int kMantissaBits>
FOVEAL_INLINE Words narrow_float(Float value, float ceiling) {
  constexpr uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
  constexpr uint32_t kSign = 1U << (kExponentBits + kMantissaBits);
  constexpr uint32_t kLeastNormal = (128 - kBias) << 23;
  // Adding this power of two leaves a subnormal's rounded mantissa in the low bits.
  constexpr uint32_t kAligner = kLeastNormal + ((23 - kMantissaBits) << 23);

  const auto bits = bit_cast<Words>(value);
  const Words magnitude = bits & 0x7fffffff;
  const Words top = Words{} + bit_cast<uint32_t>(ceiling);
  const Words normal = round_off<23 - kMantissaBits>(magnitude < top ? magnitude : top) -
                       ((127 - kBias) << kMantissaBits);
  const Words subnormal =
      bit_cast<Words>(bit_cast<Float>(magnitude) + bit_cast<float>(kAligner)) - kAligner;
  const Words finite = magnitude < kLeastNormal ? subnormal : normal;
  return (magnitude > 0x7f800000 ? Words{} + (kSign - 1) : finite) | ((bits >> 31) * kSign);
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
