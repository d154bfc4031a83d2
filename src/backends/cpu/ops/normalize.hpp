#pragma once

#include <cmath>

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/math.hpp"
#include "backends/cpu/simd/shuffle.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Gives scale * norm(x), a vector at a time.
class Normalizer {
 public:
  Normalizer(const float* x, const Norm* norm, float scale = 1)
      : x_(x), factor_(scale), scale_(scale) {
    if (norm == nullptr || !*norm) return;
    const int64_t size = norm->gain.shape[0];
    gain_ = floats_of(norm->gain, 0);
    if (norm->bias) {
      bias_ = floats_of(norm->bias, 0);
      Float sums{};
      for_each_vector(size,
                      [&](int64_t index, auto... count) { sums += load(x + index, count...); });
      mean_ = sum_lanes(sums) / static_cast<float>(size);
    }
    Float squares{};
    for_each_vector(size, [&](int64_t index, auto... count) {
      Float value = load(x + index, count...) - mean_;
      ((value = lane_numbers() < static_cast<float>(count) ? value : Float{}), ...);
      squares = fma(value, value, squares);
    });
    factor_ *= 1 / sqrtf(sum_lanes(squares) / static_cast<float>(size) + norm->epsilon);
  }

  template <class... Count>
  FOVEAL_INLINE Float operator()(int64_t index, Count... count) const {
    Float value = (load(x_ + index, count...) - mean_) * factor_;
    if (gain_) value *= load(gain_ + index, count...);
    return bias_ ? fma(load(bias_ + index, count...), splat(scale_), value) : value;
  }

 private:
  const float* x_;
  const float* gain_ = nullptr;
  const float* bias_ = nullptr;
  float mean_ = 0, factor_, scale_;
};

inline void normalize(const float* x, const Norm& norm, float* out) {
  const Normalizer normalized(x, &norm);
  for_each_vector(norm.gain.shape[0], [&](int64_t index, auto... count) {
    store(out + index, normalized(index, count...), count...);
  });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
