#pragma once

#include <cmath>

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/shuffle.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline float norm_factor(const float* x, const RmsNorm& norm) {
  const int64_t size = norm.gain.shape[0];
  Float squares{};
  for_each_vector(size, [&](int64_t index, auto... count) {
    const Float value = load(x + index, count...);
    squares = fma(value, value, squares);
  });
  return 1 / sqrtf(sum_lanes(squares) / static_cast<float>(size) + norm.epsilon);
}

inline void normalize(const float* x, const RmsNorm& norm, float* out) {
  const float factor = norm_factor(x, norm);
  const float* gain = floats_of(norm.gain, 0);
  for_each_vector(norm.gain.shape[0], [&](int64_t index, auto... count) {
    store(out + index, load(x + index, count...) * factor * load(gain + index, count...), count...);
  });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
