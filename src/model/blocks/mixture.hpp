#pragma once

#include "model/blocks/mlp.hpp"

namespace foveal {

/// Experts that a router chooses for each token, beside any that all tokens share.
struct Mixture final : Block {
  int64_t measure(Footprint& footprint) const override {
    const int64_t chosen = experts.routing.chosen;
    const Weights& down = *experts.down[0];
    footprint.add(*router);
    for (size_t expert = 0; expert < experts.down.size(); ++expert) {
      footprint.expert_bytes += experts.gate_and_up[expert]->bytes + experts.down[expert]->bytes;
    }
    footprint.chosen_share = static_cast<double>(chosen) / static_cast<double>(router->outputs);
    footprint.layer_operations += 2 * chosen * 3 * down.parameters;
    // The backend keeps the results of each choice; counting them here counts them as memory.
    return floats({router->inputs, router->outputs, chosen * (down.inputs + down.outputs)}) +
           (shared ? shared->measure(footprint) : 0);
  }

  void run(Forward& forward) override {
    const Tensor x = forward.normalize(forward.residual, norm);
    forward.add_experts(x, forward.project("router", x, {}, *router), experts);
    if (shared) shared->add(forward, x);
  }

  Norm norm;
  std::shared_ptr<Weights> router;
  Experts experts;
  std::unique_ptr<GatedMlp> shared;
};

}  // namespace foveal
