// What each target compiles for the small ops of models. Each does one token.
#pragma once

#include "core/model_backend.hpp"
#include "core/tensor.hpp"

namespace foveal::cpu {

struct TokenKernels {
  void (*convert)(Row from, int64_t size, Row to);
  void (*rms_norm)(const float* x, const float* gain, float epsilon, int64_t size, float* out);
  void (*split_heads)(const HeadSplit& split, int64_t token);
};

}  // namespace foveal::cpu
