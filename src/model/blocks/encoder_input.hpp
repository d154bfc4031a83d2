// What BERT and its kin have beside attention and MLPs.
#pragma once

#include "model/builder.hpp"
#include "runtime/placer.hpp"

namespace foveal::engine {

/// Replaces the residual with its norm, as after each block of a post-norm model.
struct ResidualNorm final : Block {
  explicit ResidualNorm(NormSpec own) { norm = std::move(own); }

  Layer place(Placer& placer) const override {
    return [norm = placer.place(norm)](Forward& forward, const Tensor& x, const Tensor& out, bool) {
      const Tensor normed = forward.take(x.shape[1]);
      forward.norm_gate_add({x, &norm}, normed);
      forward.norm_gate_add({normed}, out);
    };
  }
};

/// Adds the learned embeddings of each token's type and, if there are any, of its position.
struct LearnedInputs final : Block {
  /// Of the table of positions, the first so many rows are not used.
  LearnedInputs(Builder& builder, std::optional<int64_t> first_position) : width(builder.width) {
    types = builder.loader.floats("token_types.weight", {builder.size("type_vocab_size"), width});
    if (std::ssize(types) == width) {  // both texts of a pair then have it
      types.resize(2 * width);
      std::copy_n(types.begin(), width, types.begin() + width);
    }
    if (!first_position) return;
    const int64_t rows = builder.size("max_position_embeddings");
    if (rows <= *first_position) builder.config.refuse("pad_token_id leaves no positions");
    positions = builder.loader.floats("position_embd.weight", {rows, width});
    positions.erase(positions.begin(), positions.begin() + *first_position * width);
    builder.model.context = rows - *first_position;
  }

  Layer place(Placer& placer) const override {
    const auto table = [&](const std::vector<float>& values) {
      return placer.place(values, {std::ssize(values) / width, width});
    };
    return [types = table(types), positions = table(positions)](Forward& forward, const Tensor&,
                                                                const Tensor& out, bool) {
      forward.norm_gate_add({.x = types, .rows = &forward.token_types, .kept = 1}, out);
      if (!positions) return;
      forward.norm_gate_add({.x = positions, .rows = &forward.positions, .kept = 1}, out);
    };
  }

  int64_t width;
  std::vector<float> types, positions;
};

}  // namespace foveal::engine
