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

  std::shared_ptr<Weights> weights;
  Array input_order;  // int64, for GPTQ's act-order

  std::shared_ptr<Weights> down;  // of all adapters together
  std::vector<Adapter> adapters;
  Gate late_gate;  // which must wait for the adapters, so the weights have none
};

}  // namespace foveal::engine
