// What each target compiles for the small ops of models.
#pragma once

#include "backends/cpu/target.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu {

struct PanelSums {
  const float* sums = nullptr;  // [rows, kPanelColumns]
  const float* bias = nullptr;
  float factor = 1;  // of the sums
};

struct Outputs {
  float* data;
  int64_t stride;
  bool add;
};

struct TokenKernels {
  void (*convert)(Row from, int64_t size, Row to);
  void (*normalize)(const float* x, const RmsNorm& norm, float* out);
  /// One row of `size`.
  void (*norm_gate_add)(const NormGateAdd& how, const float* x, const float* gate, int64_t size,
                        float* out);
  void (*convolve)(const Convolution& convolution, int64_t token);
  /// Adds the biases, joins `first` to any `second`, and stores the result.
  void (*finish_panel)(PanelSums first, PanelSums second, Gate gate, int64_t rows, int64_t columns,
                       Outputs out);
  /// out += factor * x
  void (*add_scaled)(const float* x, float factor, int64_t size, float* out);
};

const TokenKernels& token_kernels();

}  // namespace foveal::cpu
