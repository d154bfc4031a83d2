#pragma once

#include "model/blocks/recurrent_weights.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {

/// LFM2's mixer: C * convolution(B * x), where all three are projections of the input.
struct ShortConvolution final : Block {
  ShortConvolution(Builder& builder, int64_t layer) {
    Loader& loader = builder.loader;
    const std::string prefix = Builder::name(layer, "conv.");
    const int64_t width = builder.width;
    const bool biased = builder.config.flag("conv_bias", false);
    norm = builder.norm(layer, "input_layernorm");
    inputs.parts = loader.linears(prefix, {{"b", width}, {"c", width}, {"x", width}},
                                  prefix + "in_proj", width, biased);
    taps = {loader, prefix + "conv", width,
            builder.config.integer("conv_L_cache", 2, Convolution::kMostTaps), biased};
    output = loader.linear(prefix + "out_proj", width, width, biased);
  }

  Reach reach() const override { return Reach::kWritesCache; }
  Layer place(Placer& placer) const override {
    const Range own = shard(placer.rank, output.inputs(), output.block(), "channels");
    const RecurrentCacheGroup& group =
        placer.groups.recurrent.join({.taps = taps.count, .bare_channels = own.size()}, placer);
    return [&group, state = group.allocate_layer(placer), norm = placer.place(norm),
            inputs = placer.column_parallel(inputs, {{0, own}, {1, own}, {2, own}}),
            taps = taps.place(placer, {own}), output = placer.row_parallel(output, own)](
               Forward& forward, const Tensor& x, const Tensor& out, bool add) {
      const Tensor all = forward.project("convolution inputs", x, norm, *inputs);
      const int64_t size = output->inputs;
      const auto part = [&](int64_t index) {
        return slice(all, 1, Range{0, size}.shift(index * size));
      };
      const auto times = [&](const Tensor& first, const Tensor& second) {
        const Tensor product = forward.take(size);
        forward.norm_gate_add({.x = first, .activation = NormGateAdd::kLinear, .gate = second},
                              product);
        return product;
      };
      const Tensor mixed = group.convolve(forward, times(part(0), part(2)), taps, state, false);
      forward.project("convolution output", times(mixed, part(1)), {}, *output, out, add);
    };
  }

  Linear inputs, output;
  Taps taps;
};

}  // namespace foveal::engine
