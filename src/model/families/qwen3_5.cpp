// Qwen3.5, and the later models of its architecture: most layers are Gated DeltaNet, and attention
// has a gate on its output and rotates only part of each head.
#include "model/blocks/gated_delta.hpp"
#include "model/families/qwen.hpp"

namespace foveal {
namespace {

using enum Loader::Precision;

Recurrence::Shape read_shape(const Builder& builder) {
  const Config& config = builder.config;
  const Recurrence::Shape shape{
      .key_heads = config.integer("linear_num_key_heads", 1, 4096),
      .heads = config.integer("linear_num_value_heads", 1, 4096),
      .key_size = config.integer("linear_key_head_dim", 1, kMaxDeltaSize),
      .value_size = config.integer("linear_value_head_dim", 1, kMaxDeltaSize),
      .taps = config.integer("linear_conv_kernel_dim", 2, Convolution::kMostTaps),
      .tiled = config.flag("value_heads_tiled", false)};
  if (shape.heads % shape.key_heads != 0) {
    config.refuse("linear_num_value_heads is ", shape.heads,
                  ", but must be a multiple of linear_num_key_heads, ", shape.key_heads);
  }
  return shape;
}

/// Two matrices, which a GGUF file may have as one.
std::array<Projection, 2> load_pair(const Builder& builder, const std::string& prefix,
                                    std::array<std::string, 2> names, std::array<int64_t, 2> rows,
                                    Loader::Precision precision) {
  const Loader& loader = builder.loader;
  const std::string joined = prefix + names[0] + names[1] + ".weight";
  const auto part = [&](int index) {
    if (!loader.has(joined)) {
      return loader.linear(prefix + names[index], rows[index], builder.width, false, precision);
    }
    const StoredMatrix both = loader.matrix(joined, {rows[0] + rows[1], builder.width});
    return loader.projection(both.part(index * rows[0], rows[index]), {}, precision);
  };
  return {part(0), part(1)};
}

void add_gated_delta(Builder& builder, int64_t layer, Recurrence& recurrence) {
  Loader& loader = builder.loader;
  const Recurrence::Shape& shape = recurrence.shape;
  const std::string prefix = Builder::name(layer, "linear_attn.");
  GatedDelta& block = builder.add(std::make_unique<GatedDelta>(recurrence));
  block.norm = builder.norm(Builder::name(layer, "input_layernorm"), builder.width);
  const auto wide = load_pair(builder, prefix + "in_proj_", {"qkv", "z"},
                              {shape.channels(), shape.values()}, kUsual);
  const auto gates =
      load_pair(builder, prefix + "in_proj_", {"b", "a"}, {shape.heads, shape.heads}, kHigh);
  block.inputs = loader.declare({wide[0], wide[1], gates[0], gates[1]});

  const std::vector<float> taps =
      loader.parameters(prefix + "conv1d.weight", {shape.channels(), 1, shape.taps});
  block.taps = loader.array({shape.taps, shape.channels()}, [&](int64_t index) {
    return taps[index % shape.channels() * shape.taps + index / shape.channels()];
  });
  const bool is_rate = loader.has(prefix + "rate");  // GGUF's, which is -exp(A_log)
  const std::vector<float> rates =
      loader.parameters(prefix + (is_rate ? "rate" : "A_log"), {shape.heads});
  const std::vector<float> biases = loader.parameters(prefix + "dt_bias", {shape.heads});
  block.gates = loader.array({1, shape.heads, 1, 2}, [&](int64_t index) {
    return index % 2 == 1 ? biases[index / 2]
           : is_rate      ? rates[index / 2]
                          : -std::exp(rates[index / 2]);
  });
  block.head_norm = {loader.array(prefix + "norm.weight", shape.value_size), block.norm.epsilon};
  block.output =
      loader.declare({loader.linear(prefix + "out_proj", builder.width, shape.values())});
}

void add_mixture(Builder& builder, int64_t layer, Gate gate) {
  Mixture& mixture = add_qwen_mixture(builder, layer, gate, true);
  mixture.shared = builder.mlp(layer, "mlp.shared_expert",
                               builder.size("shared_expert_intermediate_size"), gate);
  mixture.shared_gate = builder.loader.declare({builder.loader.linear(
      Builder::name(layer, "mlp.shared_expert_gate"), 1, builder.width, false, kExact)});
}

}  // namespace

Network build_qwen3_5(const Config& given, Loader& loader) {
  const bool sparse = given.text("model_type").starts_with("qwen3_5_moe");
  Builder builder(given, loader, R"({
      "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
      "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
                  given.flag("norms_shifted", false) ? 0.0F : 1.0F);
  const Config& config = builder.config;
  const Geometry::Settings settings = builder.attention_settings();
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  if (gate.kind != Gate::kSilu) config.refuse("hidden_act must be silu");
  Recurrence* recurrence = nullptr;
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const bool usual = (layer + 1) % builder.size("full_attention_interval") != 0;
    if (builder.is_of_type(layer, "linear_attention", usual)) {
      if (!recurrence)
        recurrence = &builder.group(std::make_unique<Recurrence>(read_shape(builder)));
      add_gated_delta(builder, layer, *recurrence);
    } else {
      builder.add_attention(layer, builder.geometry(settings), {biased, biased},
                            {.head_norms = true, .gated = true});
    }
    if (sparse) {
      add_mixture(builder, layer, gate);
    } else {
      builder.add_mlp(layer, gate);
    }
  }
  return builder.finish();
}

}  // namespace foveal
