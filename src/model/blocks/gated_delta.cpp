#include "model/blocks/gated_delta.hpp"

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
  std::shared_ptr<Weights> inputs, output;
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
  // Two matrices, which a GGUF file may have as one.
  const auto load_pair = [&](std::array<std::string, 2> names, std::array<int64_t, 2> rows,
                             Loader::Precision precision) {
    const std::string joined = prefix + "in_proj_" + names[0] + names[1] + ".weight";
    for (const int part : {0, 1}) {
      const std::string own = prefix + "in_proj_" + names[part] + ".weight";
      const StoredMatrix matrix = loader.has(joined)
                                      ? loader.matrix(joined, {rows[0] + rows[1], builder.width})
                                            .part(part * rows[0], rows[part])
                                      : loader.matrix(own, {rows[part], builder.width});
      inputs.parts.push_back(loader.projection(matrix, {}, precision));
    }
  };
  norm = builder.norm(layer, "input_layernorm");
  load_pair({"qkv", "z"}, {shape.channels(), shape.values()}, Loader::Precision::kUsual);
  load_pair({"b", "a"}, {shape.heads, shape.heads}, Loader::Precision::kHigh);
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
      placer.column_parallel(inputs, {{0, channels[0]},
                                      {0, channels[1]},
                                      {0, channels[2]},
                                      {1, values},
                                      {2, heads},
                                      {3, heads}}),
      placer.row_parallel(output, values)};
}

}  // namespace foveal::engine
