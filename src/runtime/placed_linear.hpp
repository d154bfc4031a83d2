#pragma once

#include "core/model_backend.hpp"

namespace foveal::engine {

/// A Linear on its backend: the weights of its GEMM, and what Forward does around that.
struct PlacedLinear : WeightsSummary {
  /// LoRA adds up(down(x)) to the outputs of one part.
  struct Adapter {
    Range ranks, outputs;
    std::shared_ptr<Weights> up;
  };

  /// A part whose inputs and outputs are clamped is a GEMM of its own.
  struct Clipped {
    Bounds input_bounds, output_bounds;
    std::shared_ptr<Weights> weights;
  };

  std::shared_ptr<Weights> weights;  // unless it is clipped
  std::vector<Clipped> clipped;
  Array input_order;  // int64, for GPTQ's act-order

  std::shared_ptr<Weights> down;  // of all adapters together
  std::vector<Adapter> adapters;
  Gate late_gate;  // which must wait for the adapters or the clamps, so the weights have none
};

}  // namespace foveal::engine
