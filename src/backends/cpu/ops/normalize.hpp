#pragma once

#include <cmath>

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/shuffle.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline void normalize(const float* x, const Norm& norm, float* out, bool add) {
  const int64_t size = norm.gain.shape[0];
  const auto* gain = static_cast<const float*>(norm.gain.data);
  Float squares{};
  for_each_vector(size, [&](int64_t index, auto... count) {
    const Float value = load(x + index, count...);
    squares = fma(value, value, squares);
  });
  const float factor = 1 / sqrtf(sum_lanes(squares) / static_cast<float>(size) + norm.epsilon);
  for_each_vector(size, [&](int64_t index, auto... count) {
    const Float value = load(x + index, count...) * factor * load(gain + index, count...);
    store(out + index, add ? load(out + index, count...) + value : value, count...);
  });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
