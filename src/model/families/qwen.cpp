// Qwen2 and 2.5 have biases on queries, keys and values. Qwen3 normalizes each head instead, and
// Qwen3-MoE has experts. Qwen3-VL is either of those with M-RoPE and DeepStack.
#include "model/blocks/deep_stack.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::qwen {
namespace {

int64_t deep_stack_of(const Builder& builder) {
  if (!builder.given.has("vision_config")) {
    return builder.config.integer("deep_stack", 0, kMaxDeepStack, 0);
  }
  const Config vision = builder.given.object("vision_config");
  const std::string key = "deepstack_visual_indexes";
  return std::min<int64_t>(vision.has(key) ? std::ssize(vision.integers(key)) : 3, kMaxDeepStack);
}

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text_model_type();
  const bool sees = type.starts_with("qwen3_vl");
  Builder builder(given, loader,
                  sees ? R"({"max_position_embeddings": 128000, "rope_theta": 5e5})"
                       : R"({"max_position_embeddings": 32768, "sliding_window": 4096})");
  const Config& config = builder.config;
  const bool third = type != "qwen2";
  const bool sparse = type == "qwen3_moe" || type.starts_with("qwen3_vl_moe");
  AttentionSpec full = builder.attention();
  if (sees) {
    interleave_axes(config, {24, 20, 20}, full.rope);
    builder.model.images = {.have_grid_positions = true, .deep_stack = deep_stack_of(builder)};
  }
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
    } else {
      MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", builder.experts()));
      moe.routing.normalized = sees || config.flag("norm_topk_prob", false);
      moe.load_experts(builder, layer, builder.size("moe_intermediate_size"), gate);
    }
    if (layer < builder.model.images.deep_stack) builder.add(DeepStack(layer));
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.set("norm_topk_prob", true);
  gguf.copy({{"n_deepstack_layers", "deep_stack"}});
}

const RegisteredFamily kFamily({{"qwen2", "qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"},
                                build,
                                {{"qwen2", "qwen2"},
                                 {"qwen3", "qwen3"},
                                 {"qwen3moe", "qwen3_moe"},
                                 {"qwen3vl", "qwen3_vl_text"},
                                 {"qwen3vlmoe", "qwen3_vl_moe_text"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::qwen
