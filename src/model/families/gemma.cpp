// Both Gemmas normalize before and after each block, and mix window and full layers. Gemma 2 caps
// its scores and logits. Gemma 3 normalizes each head, and rotates its window layers faster.
#include "model/builder.hpp"

namespace foveal {
namespace {

constexpr std::string_view kSharedDefaults = R"(
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
    "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": true})";

Builder start(const Config& config, Loader& loader, std::string defaults) {
  return {config, loader, defaults.append(kSharedDefaults),
          config.flag("norms_shifted", false) ? 0.0F : 1.0F};
}

double cap(const Config& config, const std::string& key) {
  return config.has(key) ? config.positive(key) : 0;
}

/// `settings` are those of full layers, and then of window layers.
Network build(Builder& builder, std::array<Geometry::Settings, 2> settings, bool head_norms) {
  const Config& config = builder.config;
  for (Geometry::Settings& kind : settings) {
    kind.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  }
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_activation");
  const int64_t period = config.has("layer_types") ? 1 : builder.size("sliding_window_pattern");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const auto norm = [&](std::string_view module) {
      return builder.norm(Builder::name(layer, module), builder.width);
    };
    const int64_t window = builder.window(layer, (layer + 1) % period != 0);
    Geometry& geometry = builder.geometry(settings[window == kMaxPosition ? 0 : 1], window);
    builder.add_attention(layer, geometry, {biased, biased}, {.head_norms = head_norms})
        .output_norm = norm("post_attention_layernorm");
    GatedMlp& mlp = builder.add_mlp(layer, gate, "pre_feedforward_layernorm");
    mlp.output_norm = norm("post_feedforward_layernorm");
  }
  builder.network.embedding_scale = std::sqrt(static_cast<float>(builder.width));
  builder.network.logit_cap = cap(config, "final_logit_softcapping");
  return builder.finish();
}

}  // namespace

Network build_gemma2(const Config& config, Loader& loader) {
  Builder builder = start(config, loader, R"({
      "vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window_pattern": 2,
      "attn_logit_softcapping": 50, "final_logit_softcapping": 30,)");
  Geometry::Settings settings = builder.attention_settings();
  settings.softcap = static_cast<float>(cap(builder.config, "attn_logit_softcapping"));
  return build(builder, {settings, settings}, false);
}

Network build_gemma3(const Config& given, Loader& loader) {
  Builder builder = start(given, loader, R"({
      "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6,
      "rope_theta": 1e6, "rope_local_base_freq": 1e4,)");
  const Config& config = builder.config;
  Geometry::Settings full = builder.attention_settings();
  Geometry::Settings local = full;
  const auto rotary = [&](const std::string& kind, const std::string& theta) {
    const std::optional<Config> all = rotary_settings(config);
    return read_rotary(config,
                       all && all->has(kind) ? std::optional(all->object(kind)) : std::nullopt,
                       config.positive(theta), full.shape.heads.head_size);
  };
  if (config.has("rope_parameters") && !config.has("rope_scaling")) {
    full.rotary = rotary("full_attention", "rope_theta");
  }
  local.rotary = rotary("sliding_attention", "rope_local_base_freq");
  return build(builder, {full, local}, true);
}

}  // namespace foveal
