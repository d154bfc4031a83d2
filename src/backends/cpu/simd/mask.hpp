#pragma once

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Mask values, as read_row() gives them, to what is added to scores: minus infinity removes a key.
FOVEAL_INLINE Float mask_bias(Float values, DType dtype) {
  if (dtype == DType::kBool) return values == 0 ? splat(-kInfinity) : Float{};
  const float lowest = dtype == DType::kFloat16    ? -65504.0F
                       : dtype == DType::kBfloat16 ? -0x1.fep127F
                                                   : -0x1.fffffep127F;
  return values <= lowest ? splat(-kInfinity) : values;
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
