// An encoder that normalizes before each block, with RoPE, GeGLU, and a window in most layers.
#include "model/blocks/encoder_input.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::modernbert {
namespace {

constexpr std::string_view kDefaults = R"({
    "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5,
    "local_attention": 128, "global_attn_every_n_layers": 3, "global_rope_theta": 160000,
    "local_rope_theta": 10000})";

ModelSpec build(const Config& given, Loader& loader) {
  loader.rename({{"^model.embeddings.", "embeddings."},
                 {"^model.final_norm", "final_norm"},
                 {"^embeddings.tok_embeddings", "model.embed_tokens"},
                 {"^embeddings.norm", "token_embd_norm"},
                 {"^final_norm", "model.norm"},
                 {".attn_norm", ".input_layernorm"},
                 {".attn.Wqkv", ".self_attn.qkv_proj"},
                 {".attn.Wo", ".self_attn.o_proj"},
                 {".mlp_norm", ".post_attention_layernorm"},
                 {".mlp.Wi", ".mlp.gate_up_proj"},
                 {".mlp.Wo", ".mlp.down_proj"},
                 {"^head.dense", "cls"},
                 {"^head.norm", "cls.norm"},
                 {"^classifier.", "cls.output."}});
  loader.skip("decoder.");  // of masked language modelling
  Builder builder(given, loader, kDefaults, Builder::Norms::kBefore);
  const Config& config = builder.config;
  AttentionSpec full = builder.attention();
  AttentionSpec local = full;
  const int64_t size = full.heads.head_size;
  full.rope = rope_of_layers(config, "full_attention", "global_rope_theta", size);
  local.rope = rope_of_layers(
      config, "sliding_attention",
      config.has("local_rope_theta") ? "local_rope_theta" : "global_rope_theta", size);
  local.window = builder.size("local_attention") / 2 + 1;

  builder.add(ResidualNorm(builder.norm("token_embd_norm", builder.width)));
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_activation");
  const int64_t period = builder.size("global_attn_every_n_layers");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const bool slides = builder.is_of_type(layer, "sliding_attention", layer % period != 0);
    builder.add(SelfAttention(builder, layer, slides ? local : full,
                              {.input_bias = biased, .output_bias = biased, .normed = layer > 0}));
    builder.add(GatedMlp(builder, layer, gate));
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  constexpr int64_t kMean = 1;
  gguf.set("classifier_pooling",
           gguf.size("classifier.pooling_type", kMean) == kMean ? "mean" : "cls");
  gguf.copy({{"attention.layer_norm_epsilon", "norm_eps"},
             {"attention.sliding_window", "local_attention"},
             {"attention.sliding_window_pattern", "global_attn_every_n_layers"},
             {"hidden_activation", "hidden_activation"},
             {"rope.freq_base", "global_rope_theta"},
             {"rope.freq_base_swa", "local_rope_theta"}});
  gguf.rename({{"ffn_up", "mlp.gate_up_proj"}});
}

const RegisteredFamily kFamily(
    {{"modernbert"}, build, {{"modern-bert", "modernbert"}}, translate, /*only_encodes=*/true});

}  // namespace
}  // namespace foveal::engine::modernbert
