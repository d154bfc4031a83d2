#pragma once

#include "model/builder.hpp"
#include "runtime/placer.hpp"

namespace foveal::engine {

/// SwiGLU and its kin.
struct GatedMlp final : Block {
  /// With no norm.
  GatedMlp(Builder& builder, int64_t layer, std::string_view module, int64_t inner, Gate gate) {
    const std::string prefix = Builder::name(layer, module);
    const bool biased = builder.config.flag("mlp_bias", false);
    Loader& loader = builder.loader;
    gate_and_up = {loader.linears(prefix, {{".gate_proj", inner}, {".up_proj", inner}},
                                  prefix + ".gate_up_proj", builder.width, biased),
                   gate};
    down = loader.linear(prefix + ".down_proj", builder.width, inner, biased,
                         builder.precision(layer));
  }

  /// The usual one of a layer.
  GatedMlp(Builder& builder, int64_t layer, Gate gate,
           std::string_view norm_name = "post_attention_layernorm")
      : GatedMlp(builder, layer, "mlp", builder.size("intermediate_size"), gate) {
    norm = builder.norm(layer, norm_name);
  }

  /// BERT's, with biases and with no second projection to gate.
  static GatedMlp ungated(Builder& builder, int64_t layer, Gate activation) {
    const int64_t inner = builder.size("intermediate_size");
    const std::string prefix = Builder::name(layer, "mlp");
    Loader& loader = builder.loader;
    return {
        {{loader.linear(prefix + ".up_proj", inner, builder.width, true)}, activation},
        loader.linear(prefix + ".down_proj", builder.width, inner, true, builder.precision(layer))};
  }

  Layer place(Placer& placer) const override {
    const Range own = shard(placer.rank, down.inputs(), down.block(), "columns of an MLP");
    return [norm = placer.place(norm),
            up = placer.column_parallel(gate_and_up, {{0, own}, {1, own}}),
            down = placer.row_parallel(down, own)](Forward& forward, const Tensor& x,
                                                   const Tensor& out, bool add) {
      forward.project("down", forward.project("gate and up", x, norm, *up), {}, *down, out, add);
    };
  }

  Linear gate_and_up, down;

 private:
  GatedMlp(Linear first, Linear second) : gate_and_up(std::move(first)), down(std::move(second)) {}
};

}  // namespace foveal::engine
