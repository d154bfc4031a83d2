// The Hadamard rotation, which spreads a vector's outliers over its features before it is rounded.
#pragma once

#include <cmath>
#include <functional>

#include "backends/cpu/simd/dot.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Rounds between kCount vectors that are `distance` apart, after first(vector) on each.
template <int kCount, class First>
FOVEAL_INLINE void hadamard_pass(const float* x, int64_t size, int64_t distance, float* out,
                                 const First& first) {
  for (int64_t start = 0; start < size; start += kCount * distance) {
    for (int64_t index = start; index < start + distance; index += kLanes) {
      auto values = generate<kCount>(
          [&](int part) FOVEAL_INLINED { return first(load(x + index + part * distance)); });
      unroll<std::countr_zero<unsigned>(kCount)>([&](auto round) FOVEAL_INLINED {
        values = generate<kCount>([&](int part) FOVEAL_INLINED {
          const Float other = values[part ^ 1 << round()];
          return (part >> round() & 1) == 0 ? values[part] + other : other - values[part];
        });
      });
      FOVEAL_UNROLL
      for (int part = 0; part < kCount; ++part) store(out + index + part * distance, values[part]);
    }
  }
}

/// Its own inverse. It works in blocks of the largest power of two that divides `size`, and on
/// whole vectors. `out` may be `x`.
inline void hadamard(const float* x, int64_t size, float* out) {
  const int64_t block = size & -size;
  const float factor = 1 / sqrtf(static_cast<float>(block));
  const auto within_vector = [&](Float value) FOVEAL_INLINED {
    value *= factor;
    unroll<std::countr_zero<unsigned>(kLanes)>([&](auto round) FOVEAL_INLINED {
      constexpr int kDistance = 1 << round();
      if (kDistance >= block) return;
      const Float sign = (to_nearest_int(lane_numbers()) & kDistance) != 0 ? splat(-1) : splat(1);
      value = fma(value, sign, shuffle<Swap<kDistance>>(value, value));
    });
    return value;
  };
  int64_t distance = kLanes;
  if (block >= 8 * distance) {
    hadamard_pass<8>(x, size, std::exchange(distance, 8 * distance), out, within_vector);
  } else {
    hadamard_pass<1>(x, size, distance, out, within_vector);
  }
  for (; 4 * distance <= block; distance *= 4)
    hadamard_pass<4>(out, size, distance, out, std::identity());
  if (distance < block) hadamard_pass<2>(out, size, distance, out, std::identity());
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
