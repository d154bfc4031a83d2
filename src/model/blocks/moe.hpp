#pragma once

#include "model/blocks/mlp.hpp"

namespace foveal::engine {

/// Mixture of experts (MoE): those that a router chooses for each token, beside any shared ones.
struct MoeBlock final : Block {
  MoeBlock() = default;
  /// With the usual norm and top k, and no experts yet.
  MoeBlock(Builder& builder, int64_t layer, std::string_view router_name, int64_t count,
           bool biased = false);

  /// Whether they are stored one by one, stacked, or stacked with gate and up together.
  void load_experts(Builder& builder, int64_t layer, int64_t inner, Gate gate,
                    std::string_view module = "mlp.experts.");
  Layer place(Placer& placer) const override;
  /// By token_experts.
  std::vector<int32_t> experts_of(const Batch& batch) const;

  Linear router;
  NormSpec router_norm;  // if it does not read what the experts do
  Routing routing;       // whose arrays are placed from these:
  std::vector<float> routing_bias, expert_scales;
  std::vector<int32_t> token_experts;  // [vocabulary, chosen], if a token's id chooses
  std::vector<Linear> gate_and_up, down;
  std::optional<GatedMlp> shared;
  std::optional<Linear> shared_gate;  // of one output, if the shared experts have a weight
};

/// Gemma's: the sum of a MoE and an MLP, which each have norms of their own.
struct MoeBesideMlp final : Block {
  MoeBesideMlp(MoeBlock moe, GatedMlp mlp) : moe(std::move(moe)), mlp(std::move(mlp)) {}

  bool is_sharded() const override { return false; }
  Layer place(Placer& placer) const override {
    return [moe = placer.place(moe), mlp = placer.place(mlp)](Forward& forward, const Tensor& x,
                                                              const Tensor& out, bool add) {
      moe(forward, x, out, add);
      mlp(forward, x, out, true);
    };
  }

  MoeBlock moe;
  GatedMlp mlp;
};

}  // namespace foveal::engine
