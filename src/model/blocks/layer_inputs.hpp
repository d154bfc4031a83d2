// Gemma's embeddings for each layer. One block makes them all, and each layer then gates its own.
#pragma once

#include <numbers>

#include "model/builder.hpp"
#include "runtime/placer.hpp"

namespace foveal::engine {

/// It adds nothing to the residual, and leaves its result in the Forward.
struct LayerInputs final : Block {
  LayerInputs(Builder& builder, int64_t size)
      : table(builder.loader.linear("model.embed_tokens_per_layer", builder.size("vocab_size"),
                                    builder.layers * size)),
        projection(builder.loader.linear("model.per_layer_model_projection", builder.layers * size,
                                         builder.width)) {
    norm = builder.norm("model.per_layer_projection_norm", size);
    norm.epsilon *= static_cast<float>(builder.width);  // in place of shrinking the projection
  }

  bool is_sharded() const override { return false; }
  Layer place(Placer& placer) const override {
    return [table = placer.embedding(table), projection = placer.replicated(projection),
            norm = placer.place(norm)](Forward& forward, const Tensor& x, const Tensor&, bool) {
      constexpr float kShare = 1 / std::numbers::sqrt2_v<float>;
      const int64_t size = norm.gain.shape[0];
      const int64_t layers = table->inputs / size;
      const Tensor all = forward.arena.keep(x.shape[0], table->inputs);
      forward.embed(*table, kShare * std::sqrt(static_cast<float>(size)), all);
      const Tensor projected = forward.project("layer inputs", x, {}, *projection);
      forward.layer_inputs = heads_of(all, layers, size);
      forward.norm_gate_add(
          {.x = heads_of(projected, layers, size), .norm = &norm, .factor = kShare, .kept = 1},
          forward.layer_inputs);
    };
  }

  Linear table, projection;
};

struct GatedLayerInput final : Block {
  GatedLayerInput(Builder& builder, int64_t layer, int64_t size, Gate function)
      : layer(layer),
        activation(function.kind == Gate::kGelu ? NormGateAdd::kGelu : NormGateAdd::kSilu) {
    gate = builder.loader.linear(Builder::name(layer, "per_layer_input_gate"), size, builder.width);
    output =
        builder.loader.linear(Builder::name(layer, "per_layer_projection"), builder.width, size);
    output_norm = builder.norm(layer, "post_per_layer_input_norm");
  }

  bool is_sharded() const override { return false; }
  Layer place(Placer& placer) const override {
    return [this, gate = placer.replicated(gate), output = placer.replicated(output)](
               Forward& forward, const Tensor& x, const Tensor& out, bool add) {
      const Tensor logits = forward.project("layer inputs", x, {}, *gate);
      const Tensor gated = forward.take(logits.shape[1]);
      forward.norm_gate_add({.x = slice(forward.layer_inputs, 1, {layer, layer + 1}),
                             .rows = forward.rows,
                             .activation = activation,
                             .gate = insert_axis(logits, 1)},
                            gated);
      forward.project("layer inputs", gated, {}, *output, out, add);
    };
  }

  int64_t layer;
  NormGateAdd::Activation activation;
  Linear gate, output;
};

}  // namespace foveal::engine
