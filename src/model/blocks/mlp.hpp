#pragma once

#include "model/block.hpp"

namespace foveal {

struct GatedMlp final : Block {
  int64_t measure(Footprint& footprint) const override {
    footprint.add(*gate_and_up);
    footprint.add(*down);
    return floats({down->inputs, down->outputs});
  }

  void run(Forward& forward) override { add(forward, forward.residual); }

  Tensor hidden(Forward& forward, const Tensor& x) const {
    return forward.project("gate and up", x, norm, *gate_and_up);
  }
  void add(Forward& forward, const Tensor& x) const {
    forward.add_to_residual("down", hidden(forward, x), *down, output_norm, scale);
  }

  Norm norm;
  std::shared_ptr<Weights> gate_and_up;
  std::shared_ptr<Weights> down;
  Norm output_norm;
  float scale = 1;  // of the residual, afterwards
};

}  // namespace foveal
