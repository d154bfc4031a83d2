// Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 normalizes each head instead, and
// Qwen3-MoE has experts.
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::qwen {
namespace {

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text_model_type();
  Builder builder(given, loader, R"({"max_position_embeddings": 32768, "sliding_window": 4096})");
  const Config& config = builder.config;
  const bool third = type != "qwen2";
  const bool sparse = type == "qwen3_moe";
  const AttentionSpec full = builder.attention();
  const bool biased = third && config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  const bool windows = config.flag("use_sliding_window", false);
  const int64_t full_layers = sparse ? 0 : config.integer("max_window_layers", 0, INT32_MAX, 28);
  const std::vector<int64_t> dense_layers = config.integers("mlp_only_layers");

  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    builder.add(SelfAttention(
        builder, layer, windows ? builder.windowed(full, layer, layer >= full_layers) : full,
        {.input_bias = biased || !third, .output_bias = biased, .head_norms = third}));
    if (!sparse || std::ranges::count(dense_layers, layer) > 0 ||
        (layer + 1) % builder.size("decoder_sparse_step", 1) != 0 ||
        loader.has(Builder::name(layer, "mlp.down_proj.weight"))) {  // GGUF says no more than this
      builder.add(GatedMlp(builder, layer, gate));
      continue;
    }
    MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", builder.experts()));
    moe.routing.normalized = config.flag("norm_topk_prob", false);
    moe.load_experts(builder, layer, builder.size("moe_intermediate_size"), gate);
  }
  return builder.finish();
}

const RegisteredFamily kFamily({{"qwen2", "qwen3", "qwen3_moe"},
                                build,
                                {{"qwen2", "qwen2"}, {"qwen3", "qwen3"}, {"qwen3moe", "qwen3_moe"}},
                                [](GgufTranslator& gguf) { gguf.set("norm_topk_prob", true); }});

}  // namespace
}  // namespace foveal::engine::qwen
