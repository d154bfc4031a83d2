#pragma once

#include "model/block.hpp"

namespace foveal {

struct GatedMlp final : Block {
  void place(Placer& placer) override {
    const Range own =
        divide(placer.rank, down->inputs, Placer::block_of(*down), "columns of an MLP");
    placer.outputs(gate_and_up, {{0, own}, {1, own}});
    placer.inputs(down, own);
  }

  int64_t measure(Footprint& footprint) const override {
    footprint.add(*gate_and_up);
    footprint.add(*down);
    return floats({down->inputs, down->outputs});
  }

  void run(Forward& forward) override {
    forward.add_to_residual("down", hidden(forward, forward.residual), *down, output_norm, scale);
  }

  Tensor hidden(Forward& forward, const Tensor& x) const {
    return forward.project("gate and up", x, norm, *gate_and_up);
  }

  Norm norm;
  std::shared_ptr<Weights> gate_and_up;
  std::shared_ptr<Weights> down;
  Norm output_norm;
  float scale = 1;  // of the residual, afterwards
};

}  // namespace foveal
