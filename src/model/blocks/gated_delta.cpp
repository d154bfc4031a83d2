#include "model/blocks/gated_delta.hpp"

#include <numeric>

#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

/// [tokens, features] from `first` on, as [1, heads, tokens, size].
Tensor heads_first(const Tensor& x, int64_t heads, int64_t size, int64_t first = 0) {
  Tensor view = heads_of(x, heads, size, first);
  std::swap(view.shape[0], view.shape[1]);
  std::swap(view.strides[0], view.strides[1]);
  return insert_axis(view, 0);
}

struct GatedDeltaLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const RecurrentCacheGroup::Key& shape = group.key;
    const Tensor all = forward.project("delta inputs", x, norm, *inputs);
    const Tensor mixed = forward.take(shape.channels());
    forward.run({"convolution"}, [&](ModelBackend& backend) {
      backend.convolve({slice(all, 1, {0, shape.channels()}), taps, group.links, state.recent,
                        state.tails, mixed});
    });

    const int64_t first_gate = shape.channels() + shape.values();
    const Tensor recalled = forward.take(shape.values());
    const DeltaProblem problem{
        .jobs = group.jobs,
        .q = heads_first(mixed, shape.key_heads, shape.key_size),
        .k = heads_first(mixed, shape.key_heads, shape.key_size, shape.keys()),
        .v = heads_first(mixed, shape.heads, shape.value_size, 2 * shape.keys()),
        .out = heads_first(recalled, shape.heads, shape.value_size),
        .log_decay = heads_first(all, shape.heads, 1, first_gate + shape.heads),
        .beta = heads_first(all, shape.heads, 1, first_gate),
        .states = state.states,
        .logs = state.logs,
        .gates = gates,
        .scale = 1 / std::sqrt(static_cast<float>(shape.key_size)),
        .normalizes = true,
        .tiled = shape.tiled};
    const auto floats = static_cast<double>(shape.key_size * shape.values());  // of a state
    forward.run({"delta rule", DType::kFloat32, 6 * floats * static_cast<double>(x.shape[0]),
                 4 * floats * static_cast<double>(forward.batch->sequences.size())},
                [&](ModelBackend& backend) { backend.apply_delta_rule(problem); });

    const Tensor gated = forward.take(shape.values());
    forward.norm_gate_add({.x = heads_of(recalled, shape.heads, shape.value_size),
                           .norm = &head_norm,
                           .activation = NormGateAdd::kSilu,
                           .gate = heads_of(all, shape.heads, shape.value_size, shape.channels())},
                          heads_of(gated, shape.heads, shape.value_size));
    forward.project("delta output", gated, {}, *output, out, add);
  }

  const RecurrentCacheGroup& group;
  RecurrentCacheGroup::State state;
  RmsNorm norm, head_norm;
  Array taps, gates;
  std::shared_ptr<PlacedLinear> inputs, output;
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
  taps = loader.floats(prefix + "conv1d.weight", {shape.channels(), 1, shape.taps});
  const bool is_rate = loader.has(prefix + "rate");  // GGUF's, which is -exp(A_log)
  const auto rates = loader.floats(prefix + (is_rate ? "rate" : "A_log"), {shape.heads});
  const auto biases = loader.floats(prefix + "dt_bias", {shape.heads});
  for (int64_t head = 0; head < shape.heads; ++head) {
    gates.insert(gates.end(), {is_rate ? rates[head] : -std::exp(rates[head]), biases[head]});
  }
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
  placer.footprint.layer_operations += 6 * own.key_size * own.values();

  const Range keys = features_of(key_heads, shape.key_size);
  const Range values = features_of(heads, shape.value_size);
  const std::array channels{keys, keys.shift(shape.keys()), values.shift(2 * shape.keys())};
  std::vector<float> own_taps;  // [taps, channels]
  for (int64_t tap = 0; tap < shape.taps; ++tap) {
    for (const auto [begin, end] : channels) {
      for (int64_t each = begin; each < end; ++each)
        own_taps.push_back(taps[each * shape.taps + tap]);
    }
  }
  return GatedDeltaLayer{
      group,
      group.allocate_layer(placer),
      placer.place(norm),
      placer.place(head_norm),
      placer.place(own_taps, {own.taps, own.channels()}),
      placer.place(std::span(gates).subspan(2 * heads.begin), {1, own.heads, 1, 2}),
      placer.column_parallel(
          inputs, {{0, keys}, {1, keys}, {2, values}, {3, values}, {4, heads}, {5, heads}}),
      placer.row_parallel(output, values)};
}

}  // namespace foveal::engine
