// Powers of two from their bits, for instruction sets that cannot scale by one.
#pragma once

#include "backends/cpu/simd/types.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

// The instruction set's header defines these.
FOVEAL_INLINE Float max(Float a, Float b);
FOVEAL_INLINE Float min(Float a, Float b);
FOVEAL_INLINE Float floor(Float x);

struct SplitPower {
  Float fraction;
  Float power;

  FOVEAL_INLINE Float scale(Float value) const { return value * power; }
};

FOVEAL_INLINE SplitPower split_power(Float x) {
  constexpr float kBias = 0x1p23F + 127;  // leaves the biased exponent in the low bits
  x = min(splat(128), max(splat(-127), x));
  const Float whole = floor(x);
  return {x - whole, bit_cast<Float>(bit_cast<Words>(whole + kBias) << 23)};
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
