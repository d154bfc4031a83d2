// Both Gemmas normalize before and after each block, and mix window and full layers. Gemma 2 caps
// its scores and logits. Gemma 3 normalizes each head, and rotates its window layers faster.
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::gemma {
namespace {

constexpr std::string_view kSecond = R"({
    "vocab_size": 256000, "max_position_embeddings": 8192, "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50, "final_logit_softcapping": 30,)";
constexpr std::string_view kThird = R"({
    "vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6,
    "rope_theta": 1e6, "rope_local_base_freq": 1e4,)";
constexpr std::string_view kBoth = R"(
    "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
    "num_attention_heads": 8, "num_key_value_heads": 4, "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 4096, "tie_word_embeddings": true})";

ModelSpec build(const Config& given, Loader& loader) {
  const bool third = given.text_model_type().starts_with("gemma3");
  Builder builder(given, loader, std::string(third ? kThird : kSecond).append(kBoth),
                  given.flag("norms_shifted", false) ? 0.0F : 1.0F);
  const Config& config = builder.config;
  AttentionSpec full = builder.attention();
  const int64_t size = full.heads.head_size;
  full.scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  full.sees_spans = builder.model.images.are_spans = third;
  if (!third) full.softcap = static_cast<float>(builder.cap("attn_logit_softcapping"));
  if (third && config.has("rope_parameters") && !config.has("rope_scaling")) {
    full.rope = rope_of_layers(config, "full_attention", "rope_theta", size);
  }
  const Rope local =
      third ? rope_of_layers(config, "sliding_attention", "rope_local_base_freq", size) : full.rope;

  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_activation");
  const int64_t period = config.has("layer_types") ? 1 : builder.size("sliding_window_pattern");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    AttentionSpec attention = builder.windowed(full, layer, (layer + 1) % period != 0);
    if (attention.window != kMaxPosition) attention.rope = local;
    builder.add(SelfAttention(builder, layer, attention, {biased, biased, /*head_norms=*/third}))
        .output_norm = builder.norm(layer, "post_attention_layernorm");
    builder.add(GatedMlp(builder, layer, gate, "pre_feedforward_layernorm")).output_norm =
        builder.norm(layer, "post_feedforward_layernorm");
  }
  builder.model.embedding_scale = std::sqrt(static_cast<float>(builder.width));
  builder.model.logit_cap = builder.cap("final_logit_softcapping");
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.set("norms_shifted", true);
  if (gguf.architecture == "gemma-embedding") gguf.set("use_bidirectional_attention", true);
  // The files omit this. Only the 27B models, known by their depth, depart from the head size.
  const bool largest = gguf.size("block_count") == (gguf.architecture == "gemma2" ? 46 : 62);
  gguf.set("query_pre_attn_scalar", largest ? gguf.width_per_head() : gguf.head_size());
  gguf.rename({{"ffn_norm", "pre_feedforward_layernorm"}});
}

const RegisteredFamily kFamily(
    {{"gemma2", "gemma3"},
     build,
     {{"gemma2", "gemma2"}, {"gemma3", "gemma3_text"}, {"gemma-embedding", "gemma3_text"}},
     translate});

}  // namespace
}  // namespace foveal::engine::gemma
