// Gemma's embeddings for each layer. One block makes them all, and each layer then gates its own.
#pragma once

#include <cmath>
#include <numbers>

#include "model/block.hpp"

namespace foveal {

struct LayerInputs final : Block {
  void place(Placer& placer) override {
    placer.vocabulary(table);
    placer.whole(projection);
  }

  int64_t lasting_floats() const override { return floats({table->inputs}); }
  int64_t measure(Footprint& footprint) const override {
    footprint.add(*projection);
    return floats({projection->outputs});
  }

  void run(Forward& forward) override {
    constexpr float kShare = 1 / std::numbers::sqrt2_v<float>;
    const int64_t size = norm.gain.shape[0];
    const int64_t layers = table->inputs / size;
    const Tensor all = forward.keep(table->inputs);
    forward.embed(*table, kShare * std::sqrt(static_cast<float>(size)), all);
    const Tensor projected = forward.project("layer inputs", forward.residual, {}, *projection);
    inputs = heads_of(all, layers, size);
    forward.blend(
        {.x = heads_of(projected, layers, size), .norm = &norm, .factor = kShare, .kept = 1},
        inputs);
  }

  std::shared_ptr<Weights> table, projection;
  Norm norm;
  Tensor inputs;  // of this step: [tokens, layers, size]
};

struct GatedLayerInput final : Block {
  GatedLayerInput(const LayerInputs& source, int64_t layer) : source(source), layer(layer) {}

  void place(Placer& placer) override {
    placer.whole(gate);
    placer.whole(output);
  }

  int64_t measure(Footprint& footprint) const override {
    footprint.add(*gate);
    footprint.add(*output);
    return floats({gate->outputs, gate->outputs, output->outputs});
  }

  void run(Forward& forward) override {
    const Tensor logits = forward.project("layer inputs", forward.residual, {}, *gate);
    const Tensor gated = forward.take(logits.shape[0], logits.shape[1]);
    forward.blend({.x = slice(source.inputs, 1, {layer, layer + 1}),
                   .rows = forward.rows,
                   .activation = activation,
                   .gate = insert_axis(logits, 1)},
                  gated);
    forward.add_to_residual("layer inputs", gated, *output, output_norm, scale);
  }

  const LayerInputs& source;
  int64_t layer;
  std::shared_ptr<Weights> gate, output;
  Blend::Activation activation = Blend::kGelu;
  Norm output_norm;
  float scale = 1;  // of the residual, afterwards
};

}  // namespace foveal
