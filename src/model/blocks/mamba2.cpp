#include "model/blocks/mamba2.hpp"

#include <nlohmann/json.hpp>

#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

struct Mamba2Layer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const RecurrentCacheGroup::Key& shape = group.key;
    const int64_t inner = shape.values();
    const Tensor all = forward.project("mamba inputs", x, norm, *inputs);
    const Tensor mixed = group.convolve(forward, slice(all, 1, {inner, inner + shape.channels()}),
                                        taps, state, true);
    const Tensor steps = heads_of(all, shape.heads, 1, inner + shape.channels());
    const Tensor values = heads_of(mixed, shape.heads, shape.value_size);
    const Tensor recalled =
        group.recall(forward,
                     {.q = heads_of(mixed, shape.key_heads, shape.key_size, inner + shape.keys()),
                      .k = heads_of(mixed, shape.key_heads, shape.key_size, inner),
                      .v = values,
                      .log_decay = steps,
                      .beta = steps,
                      .gates = gates,
                      .only_adds = true},
                     state);

    Tensor each_token = skips;
    each_token.shape[0] = x.shape[0];
    each_token.strides[0] = 0;
    forward.norm_gate_add(
        {.x = values, .activation = NormGateAdd::kLinear, .gate = each_token, .kept = 1},
        heads_of(recalled, shape.heads, shape.value_size));
    const Tensor gated = forward.take(inner);
    forward.norm_gate_add(
        {.x = recalled, .activation = NormGateAdd::kSilu, .gate = slice(all, 1, {0, inner})},
        gated);
    for (int64_t index = 0; index < shape.key_heads; ++index) {
      const Range own = Range{0, inner}.part(index, shape.key_heads);
      forward.norm_gate_add({slice(gated, 1, own), &group_norms[index]}, slice(recalled, 1, own));
    }
    forward.project("mamba output", recalled, {}, *output, out, add);
  }

  const RecurrentCacheGroup& group;
  RecurrentCacheGroup::State state;
  Norm norm;
  Array taps, gates, skips;
  std::shared_ptr<PlacedLinear> inputs, output;
  std::vector<Norm> group_norms;
};

}  // namespace

Mamba2::Mamba2(Builder& builder, int64_t layer) {
  const Config& config = builder.config;
  const int64_t heads = config.integer("mamba_n_heads", 1, 4096, 128);
  const int64_t size = config.has("mamba_d_head") && !config.is_text("mamba_d_head")
                           ? builder.size("mamba_d_head")
                           : builder.size("mamba_expand", 2) * builder.width / heads;
  shape = {.key_heads = config.integer("mamba_n_groups", 1, heads, 1),
           .heads = heads,
           .key_size = config.integer("mamba_d_state", 1, kMaxDeltaSize, 256),
           .value_size = size,
           .taps = config.integer("mamba_d_conv", 2, Convolution::kMostTaps, 4)};
  if (size < 1 || size > kMaxDeltaSize || heads % shape.key_heads != 0) {
    config.refuse("mamba_n_heads must be a multiple of mamba_n_groups, and a head have 1 to ",
                  kMaxDeltaSize, " features");
  }
  if (const nlohmann::json* limits = config.find("time_step_limit");
      limits != nullptr && (!limits->is_array() || limits->size() != 2 || limits->front() != 0 ||
                            limits->back() < 1e30)) {
    config.refuse("time_step_limit is supported only as 0 to infinity");
  }

  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "mamba.");
  const bool biased = config.flag("mamba_proj_bias", false);
  const int64_t inner = shape.values();
  norm = builder.norm(layer, "input_layernorm");
  inputs =
      loader.linear(prefix + "in_proj", inner + shape.channels() + heads, builder.width, biased);
  taps = {loader, prefix + "conv1d", shape.channels(), shape.taps,
          config.flag("mamba_conv_bias", true)};
  gates = load_decay_gates(loader, prefix, heads);
  skips = loader.floats(prefix + "D", {heads});
  const int64_t each = inner / shape.key_heads;
  const std::vector<float> gains =
      loader.floats(prefix + "norm.weight",
                    loader.is_gguf() ? std::vector{shape.key_heads, each} : std::vector{inner});
  for (auto first = gains.begin(); first != gains.end(); first += each) {
    group_norms.push_back({{first, first + each}, norm.epsilon});
  }
  output = loader.linear(prefix + "out_proj", builder.width, inner, biased);
}

Layer Mamba2::place(Placer& placer) const {
  const RecurrentCacheGroup& group = placer.groups.recurrent.join(shape, placer);
  Mamba2Layer layer{group,
                    group.allocate_layer(placer),
                    placer.place(norm),
                    taps.place(placer, {{0, shape.channels()}}),
                    placer.place(gates, {1, shape.heads, 1, 2}),
                    placer.place(skips, {1, shape.heads, 1}),
                    placer.replicated(inputs),
                    placer.replicated(output)};
  for (const NormSpec& each : group_norms) layer.group_norms.push_back(placer.place(each));
  return layer;
}

}  // namespace foveal::engine
