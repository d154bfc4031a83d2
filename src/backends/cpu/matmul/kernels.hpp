// What each target compiles for matrix products.
#pragma once

#include <vector>

#include "core/arithmetic.hpp"
#include "core/model_backend.hpp"
#include "core/os/mapping.hpp"

namespace foveal::cpu {

struct MatmulKernels;

/// Panels of as many columns as one register tile has, each [step along the inputs][strip], in the
/// checkpoint's type. A gated panel is half gates, then the half that they multiply.
struct PackedWeights : Weights {
  const MatmulKernels* kernels = nullptr;
  int64_t panels = 0;
  int64_t panel_bytes = 0;
  os::Mapping memory;
  std::vector<float> bias;  // [panel][column], or empty
};

struct Product {
  const PackedWeights& weights;
  const std::byte* left;  // from prepare()
  const Tensor& out;
  bool add;
};

struct MatmulKernels {
  int64_t tile_rows;
  int64_t panel_columns;
  int64_t (*panel_elements)(int64_t inputs);
  void (*pack)(std::span<const Projection> parts, PackedWeights& weights, int64_t panel);
  void (*embed)(const PackedWeights& table, int64_t token, float* out);

  int64_t (*left_row_bytes)(int64_t inputs);
  /// Rounds rows of x to what the dot instruction takes.
  void (*prepare)(const Tensor& x, Range rows, std::byte* left);
  void (*multiply)(const Product& product, Range rows, Range panels);
};

}  // namespace foveal::cpu
