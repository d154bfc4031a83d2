#include "model/blocks/gated_delta.hpp"

#include <numeric>

#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

struct GatedDeltaLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const RecurrentCacheGroup::Key& shape = group.key;
    const Tensor all = forward.project("delta inputs", x, norm, *inputs);
    const Tensor mixed =
        group.convolve(forward, slice(all, 1, {0, shape.channels()}), taps, state, true);
    const int64_t first_gate = shape.channels() + shape.values();
    const Tensor recalled =
        group.recall(forward,
                     {.q = heads_of(mixed, shape.key_heads, shape.key_size),
                      .k = heads_of(mixed, shape.key_heads, shape.key_size, shape.keys()),
                      .v = heads_of(mixed, shape.heads, shape.value_size, 2 * shape.keys()),
                      .log_decay = heads_of(all, shape.heads, 1, first_gate + shape.heads),
                      .beta = heads_of(all, shape.heads, 1, first_gate),
                      .gates = gates,
                      .scale = 1 / std::sqrt(static_cast<float>(shape.key_size)),
                      .normalizes = true},
                     state);

    const Tensor gated = forward.take(shape.values());
    forward.norm_gate_add({.x = heads_of(recalled, shape.heads, shape.value_size),
                           .norm = &head_norm,
                           .activation = output_gate,
                           .gate = heads_of(all, shape.heads, shape.value_size, shape.channels())},
                          heads_of(gated, shape.heads, shape.value_size));
    forward.project("delta output", gated, {}, *output, out, add);
  }

  const RecurrentCacheGroup& group;
  RecurrentCacheGroup::State state;
  Norm norm, head_norm;
  Array taps, gates;
  std::shared_ptr<PlacedLinear> inputs, output;
  NormGateAdd::Activation output_gate;
};

}  // namespace

GatedDelta::GatedDelta(Builder& builder, int64_t layer)
    : shape{.key_heads = builder.config.integer("linear_num_key_heads", 1, 4096),
            .heads = builder.config.integer("linear_num_value_heads", 1, 4096),
            .key_size = builder.config.integer("linear_key_head_dim", 1, kMaxDeltaSize),
            .value_size = builder.config.integer("linear_value_head_dim", 1, kMaxDeltaSize),
            .taps = builder.config.integer("linear_conv_kernel_dim", 2, Convolution::kMostTaps),
            .tiled = builder.config.flag("value_heads_tiled", false)} {
  if (shape.heads % shape.key_heads != 0) {
    builder.config.refuse("linear_num_value_heads is ", shape.heads,
                          ", but must be a multiple of linear_num_key_heads, ", shape.key_heads);
  }
  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "linear_attn.");
  // In the matrices that Qwen3-Next fuses, each key head's rows are together.
  const bool grouped = builder.model_type == "qwen3_next";
  const auto load = [&](const std::string& name, std::initializer_list<int64_t> parts,
                        Loader::Precision precision) {
    const std::string tensor = prefix + "in_proj_" + name + ".weight";
    const int64_t rows = std::accumulate(parts.begin(), parts.end(), int64_t{0});
    const StoredMatrix all = loader.matrix(tensor, {rows, builder.width});
    const int64_t groups = grouped && (name == "qkvz" || name == "ba") ? shape.key_heads : 1;
    for (int64_t first = 0; const int64_t size : parts) {
      inputs.parts.push_back(
          loader.projection(all.part_of_each(groups, first, size / groups), {}, precision));
      first += size / groups;
    }
  };
  using enum Loader::Precision;
  norm = builder.norm(layer, "input_layernorm");
  if (loader.has(prefix + "in_proj_qkvz.weight")) {
    load("qkvz", {shape.keys(), shape.keys(), shape.values(), shape.values()}, kUsual);
  } else {
    load("qkv", {shape.keys(), shape.keys(), shape.values()}, kUsual);
    load("z", {shape.values()}, kUsual);
  }
  if (loader.has(prefix + "in_proj_ba.weight")) {
    load("ba", {shape.heads, shape.heads}, kHigh);
  } else {
    for (const char* name : {"b", "a"}) load(name, {shape.heads}, kHigh);
  }
  taps = {loader, prefix + "conv1d", shape.channels(), shape.taps, false};
  gates = load_decay_gates(loader, prefix, shape.heads);
  head_norm = {loader.floats(prefix + "norm.weight", {shape.value_size}), norm.epsilon};
  output = loader.linear(prefix + "out_proj", builder.width, shape.values());
}

Layer GatedDelta::place(Placer& placer) const {
  // A group of heads has one key head or, if heads are tiled, one of each.
  const int64_t size = shape.tiled ? shape.key_heads : shape.heads / shape.key_heads;
  const Range heads = shard_heads(placer.rank, shape.heads, size, shape.value_size, output.block());
  const Range key_heads = shape.tiled
                              ? heads.shift(-round_down(heads.begin, size)).intersect({0, size})
                              : groups_of(heads, size);
  RecurrentCacheGroup::Key own = shape;
  own.heads = heads.size();
  own.key_heads = key_heads.size();
  const RecurrentCacheGroup& group = placer.groups.recurrent.join(own, placer);

  const Range keys = features_of(key_heads, shape.key_size);
  const Range values = features_of(heads, shape.value_size);
  return GatedDeltaLayer{
      group,
      group.allocate_layer(placer),
      placer.place(norm),
      placer.place(head_norm),
      taps.place(placer, {keys, keys.shift(shape.keys()), values.shift(2 * shape.keys())}),
      placer.place(std::span(gates).subspan(2 * heads.begin), {1, own.heads, 1, 2}),
      placer.column_parallel(
          inputs, {{0, keys}, {1, keys}, {2, values}, {3, values}, {4, heads}, {5, heads}}),
      placer.row_parallel(output, values),
      output_gate};
}

}  // namespace foveal::engine
