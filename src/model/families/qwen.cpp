// Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 normalizes each head instead, and
// Qwen3-MoE has experts.
#include "model/families/qwen.hpp"

namespace foveal {

Mixture& add_qwen_mixture(Builder& builder, int64_t layer, Gate gate, bool normalized) {
  const int64_t experts =
      builder.size(builder.config.has("num_local_experts") ? "num_local_experts" : "num_experts");
  Mixture& mixture = builder.add_mixture(layer, "mlp.gate", experts);
  mixture.experts.routing.normalized = normalized;
  builder.load_experts(layer, builder.size("moe_intermediate_size"), gate, mixture);
  return mixture;
}

Network build_qwen(const Config& given, Loader& loader) {
  const std::string type = given.text("model_type");
  Builder builder(given, loader, R"({"max_position_embeddings": 32768, "sliding_window": 4096})");
  const Config& config = builder.config;
  const bool third = type != "qwen2";
  const bool sparse = type == "qwen3_moe";
  const Geometry::Settings settings = builder.attention_settings();
  const bool biased = third && config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  const bool windows = config.flag("use_sliding_window", false);
  const int64_t full_layers = sparse ? 0 : config.integer("max_window_layers", 0, INT32_MAX, 28);
  const std::vector<int64_t> dense_layers = config.integers("mlp_only_layers");

  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const int64_t window = windows ? builder.window(layer, layer >= full_layers) : kMaxPosition;
    builder.add_attention(layer, builder.geometry(settings, window), {biased || !third, biased},
                          {.head_norms = third});
    if (!sparse || std::ranges::count(dense_layers, layer) > 0 ||
        (layer + 1) % builder.size("decoder_sparse_step", 1) != 0 ||
        loader.has(Builder::name(layer, "mlp.down_proj.weight"))) {  // GGUF says no more than this
      builder.add_mlp(layer, gate);
    } else {
      add_qwen_mixture(builder, layer, gate, config.flag("norm_topk_prob", false));
    }
  }
  return builder.finish();
}

}  // namespace foveal
