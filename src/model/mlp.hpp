#pragma once

#include "model/block.hpp"

namespace foveal {

struct GatedMlp final : Block {
  Norm norm;
  std::shared_ptr<Weights> gate_and_up;
  std::shared_ptr<Weights> down;

  void add_cost(Cost& cost) const override {
    cost.add(*gate_and_up);
    cost.add(*down);
  }

  void run(const Forward& forward) override {
    forward.add_to_residual(forward.project(forward.normed(norm), *gate_and_up), *down);
  }
};

}  // namespace foveal
