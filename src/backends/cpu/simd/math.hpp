// Elementary functions. The polynomials are minimax fits of the relative error.
#pragma once

#include <array>
#include <limits>
#include <numbers>

#include "backends/cpu/simd/primitives.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

/// 0, 1, 2 and so on.
FOVEAL_INLINE Float lane_numbers() {
  constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_whole<Float>(kNumbers);
}

FOVEAL_INLINE Float abs(Float x) { return bit_cast<Float>(bit_cast<Words>(x) & 0x7fffffff); }

/// Coefficients go from the highest power down.
template <class... Coefficients>
FOVEAL_INLINE Float polynomial(Float x, float highest, Coefficients... rest) {
  Float sum = splat(highest);
  ((sum = fma(sum, x, splat(rest))), ...);
  return sum;
}

/// 2^x within 2e-7, or 1e-4 if kCoarse. Exactly 1 at 0, exactly 0 from -127 down to minus infinity,
/// and infinite from 128 up. NaN stays NaN.
template <bool kCoarse = false>
FOVEAL_INLINE Float exp2(Float x) {
  const SplitPower split = split_power(x);
  if constexpr (kCoarse) {
    return split.scale(polynomial(split.fraction, 0.0770671974F, 0.227644822F, 0.695116825F, 1.0F));
  } else {
    return split.scale(polynomial(split.fraction, 0.00186713169F, 0.0090170269F, 0.0557999155F,
                                  0.240164449F, 0.693151312F, 1.0F));
  }
}

/// cap * tanh(x / cap), to within about an ulp.
FOVEAL_INLINE Float soft_cap(Float x, float cap, float inverse_cap) {
  constexpr float kSmall = 0.625F;
  const Float ratio = abs(x) * inverse_cap;
  const Float square = ratio * ratio;
  const Float series =
      polynomial(square, -0.005717045F, 0.020650587F, -0.053743498F, 0.13331491F, -0.33333284F);
  const Float near = fma(x * square, series, x);
  if (!any_greater(ratio, splat(kSmall))) return near;
  const Float decay = exp2(ratio * (-2 * kLog2E));
  const Float far = cap - cap * (2 * decay / (1 + decay));
  return ratio > kSmall ? (x < 0 ? -far : far) : near;
}

/// x * sigmoid(argument)
FOVEAL_INLINE Float swish(Float x, Float argument) {
  const Float decay = exp2(abs(argument) * -kLog2E);
  return (argument < 0 ? x * decay : x) / (1 + decay);
}

FOVEAL_INLINE Float clamp(Float x, float least, float most) {
  return min(splat(most), max(splat(least), x));
}

/// To the nearest integer, for sizes below 2^22.
FOVEAL_INLINE Float nearest(Float x) { return (x + 0x1.8p23F) - 0x1.8p23F; }
FOVEAL_INLINE Int to_nearest_int(Float x) { return bit_cast<Int>(x + 0x1.8p23F) - 0x4b400000; }

template <class Integers>
FOVEAL_INLINE Float to_float(Integers x) {
  return __builtin_convertvector(bit_cast<Int>(x), Float);
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
