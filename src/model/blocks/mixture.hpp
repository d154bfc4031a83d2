#pragma once

#include "model/blocks/mlp.hpp"

namespace foveal {

/// Experts that a router chooses for each token, beside any that all tokens share.
struct Mixture : Block {
  void place(Placer& placer) override {
    check_division(placer.rank, router->outputs, 1, "experts");
    placer.whole(router);
    experts.rank = placer.rank;
    placer.dealt(experts.gate_and_up);
    placer.dealt(experts.down);
    if (shared) shared->place(placer);
    if (shared_gate) placer.whole(shared_gate);
  }

  int64_t measure(Footprint& footprint) const override {
    const int64_t chosen = experts.routing.chosen;
    const Weights& down = *experts.down[0];
    footprint.add(*router);
    if (shared_gate) footprint.add(*shared_gate);
    for (size_t expert = 0; expert < experts.down.size(); ++expert) {
      footprint.expert_bytes += experts.gate_and_up[expert]->bytes + experts.down[expert]->bytes;
    }
    footprint.chosen_share = static_cast<double>(chosen) / static_cast<double>(router->outputs);
    footprint.layer_operations +=
        2 * chosen * 3 * down.parameters * std::ssize(experts.down) / router->outputs;
    // The backend keeps the results of each choice; counting them here counts them as memory.
    return floats({router->inputs, 1, router->outputs, chosen * (down.inputs + down.outputs)}) +
           (shared ? shared->measure(footprint) : 0);
  }

  void run(Forward& forward) override {
    const Tensor x = forward.normalize(forward.residual, norm);
    // One sum over the ranks takes in the residual, which only the first keeps, and all experts.
    if (!forward.backend.rank().leads()) forward.blend({.x = x, .factor = 0}, forward.residual);
    forward.add_experts(x, forward.project("router", x, {}, *router), experts, forward.residual);
    if (shared_gate) {
      forward.blend({.x = forward.project("down", shared->hidden(forward, x), {}, *shared->down),
                     .activation = Blend::kSigmoid,
                     .gate = forward.project("router", x, {}, *shared_gate),
                     .kept = 1},
                    forward.residual);
    } else if (shared) {
      forward.project_into("down", shared->hidden(forward, x), {}, *shared->down, forward.residual,
                           true);
    }
    forward.sum_over_ranks(forward.residual);
  }

  Norm norm;
  std::shared_ptr<Weights> router;
  Experts experts;
  std::unique_ptr<GatedMlp> shared;
  std::shared_ptr<Weights> shared_gate;  // of one output, if the shared experts have a weight
};

/// Gemma's: the router and each branch have norms of their own, and so has the sum.
struct NormedMixture final : Mixture {
  int64_t measure(Footprint& footprint) const override {
    return Mixture::measure(footprint) + 2 * floats({router->inputs});
  }

  void run(Forward& forward) override {
    const Tensor& residual = forward.residual;
    const Tensor x = forward.normalize(residual, norm);
    const Tensor mixed = forward.take(x.shape[0], x.shape[1]);
    forward.blend({.x = x, .factor = 0}, mixed);
    forward.add_experts(x, forward.project("router", residual, router_norm, *router), experts,
                        mixed);
    forward.sum_over_ranks(mixed);
    const Tensor sum = forward.normalize(mixed, experts_norm);
    const Tensor dense =
        forward.project("down", shared->hidden(forward, residual), {}, *shared->down);
    forward.sum_over_ranks(dense);
    forward.blend({.x = dense, .norm = &shared->output_norm, .kept = 1}, sum);
    forward.blend({.x = sum, .norm = &output_norm, .factor = scale, .kept = scale}, residual);
  }

  Norm router_norm, experts_norm, output_norm;
  float scale = 1;  // of the residual, afterwards
};

}  // namespace foveal
