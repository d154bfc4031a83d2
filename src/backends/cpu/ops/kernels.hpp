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
  void (*normalize)(const float* x, const Norm& norm, float* out);
  /// One row of `size`.
  void (*norm_gate_add)(const NormGateAdd& how, const float* x, const float* gate, int64_t size,
                        float* out);
  /// Normalizes, rotates and converts. Pairs stay where they are.
  void (*move_head)(const HeadPart& part, int64_t token, int64_t head, Row to);
  void (*pool_rows)(const Pooling& pooling, int64_t entry);
  void (*mix_streams)(const StreamMix& mix, int64_t token);
  void (*convolve)(const Convolution& convolution, int64_t token);
  /// Adds the biases, joins `first` to any `second`, and stores the result.
  void (*finish_panel)(PanelSums first, PanelSums second, Gate gate, int64_t rows, int64_t columns,
                       Outputs out);
  /// out += factor * x
  void (*add_scaled)(const float* x, float factor, int64_t size, float* out);
};

const TokenKernels& token_kernels();

}  // namespace foveal::cpu
