// Encoders that normalize after each block. RoBERTa counts positions from past its padding token.
// nomic-bert has RoPE in their place, a gated MLP and no biases.
#include "model/blocks/encoder_input.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::bert {
namespace {

/// nomic-bert's first configs have GPT-2's names.
std::string defaults_of(const Config& given, bool is_nomic) {
  std::string json = is_nomic ? R"({"hidden_act": "silu", "rope_theta": 1000, )"
                              : R"({"hidden_act": "gelu", "max_position_embeddings": 512, )";
  for (const auto& [theirs, ours] : Renames{{"n_embd", "hidden_size"},
                                            {"n_layer", "num_hidden_layers"},
                                            {"n_head", "num_attention_heads"},
                                            {"n_inner", "intermediate_size"},
                                            {"rotary_emb_base", "rope_theta"}}) {
    if (const std::string key(theirs); given.has(key)) {
      json.append("\"").append(ours).append("\": " + std::to_string(given.number(key)) + ", ");
    }
  }
  return json + R"("type_vocab_size": 2, "layer_norm_eps": 1e-12, "pad_token_id": 1})";
}

void rename(Loader& loader) {
  loader.rename({{"^bert.", ""},
                 {"^roberta.", ""},
                 {"^nomic_bert.", ""},
                 {".gamma", ".weight"},
                 {".beta", ".bias"},
                 {"^embeddings.word_embeddings", "model.embed_tokens"},
                 {"^embeddings.position_embeddings", "position_embd"},
                 {"^embeddings.token_type_embeddings", "token_types"},
                 {"^embeddings.LayerNorm", "token_embd_norm"},
                 {"^encoder.layer.", "model.layers."},
                 {"attention.self.query", "self_attn.q_proj"},
                 {"attention.self.key", "self_attn.k_proj"},
                 {"attention.self.value", "self_attn.v_proj"},
                 {"attention.output.dense", "self_attn.o_proj"},
                 {"attention.output.LayerNorm", "post_attention_layernorm"},
                 {"intermediate.dense", "mlp.up_proj"},
                 {"output.dense", "mlp.down_proj"},
                 {"output.LayerNorm", "post_mlp_layernorm"},
                 {"^pooler.dense", "cls"},
                 {"^classifier.dense", "cls"},
                 {"^classifier.out_proj", "cls.output"},
                 {"^classifier.", "cls.output."},
                 // nomic-bert's
                 {"^emb_ln", "token_embd_norm"},
                 {"^encoder.layers.", "model.layers."},
                 {"^layers.", "model.layers."},
                 {".attn.Wqkv", ".self_attn.qkv_proj"},
                 {".attn.out_proj", ".self_attn.o_proj"},
                 {".fc11", ".up_proj"},
                 {".fc12", ".gate_proj"},
                 {".fc2", ".down_proj"},
                 {".norm1", ".post_attention_layernorm"},
                 {".norm2", ".post_mlp_layernorm"}});
  loader.skip("embeddings.position_ids");
}

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text("model_type");
  const bool is_nomic = type == "nomic_bert";
  rename(loader);
  Builder builder(given, loader, defaults_of(given, is_nomic), Builder::Norms::kAfter);
  const Config& config = builder.config;
  if (config.text("position_embedding_type", "absolute") != "absolute" && !is_nomic) {
    config.refuse("position_embedding_type must be absolute");
  }
  if (config.flag("is_decoder", false) || config.number("moe_every_n_layers", 0) != 0) {
    config.refuse("is_decoder and moe_every_n_layers are not supported");
  }
  AttentionSpec attention = builder.attention();
  std::optional<int64_t> first_position;
  if (is_nomic) {
    builder.model.context = std::max(builder.model.context, builder.size("n_positions", 1));
  } else {
    attention.rope = Rope::none();
    first_position = type == "bert" ? 0 : config.integer("pad_token_id", 0, kMaxModelSize) + 1;
  }
  const auto add_norm = [&](const std::string& name) {
    builder.add(ResidualNorm(builder.norm(name, builder.width)));
  };

  builder.add(LearnedInputs(builder, first_position));
  add_norm("token_embd_norm");
  const Gate gate = builder.activation("hidden_act");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    builder.add(SelfAttention(builder, layer, attention, {!is_nomic, !is_nomic}));
    add_norm(Builder::name(layer, "post_attention_layernorm"));
    builder.add(is_nomic ? GatedMlp(builder, layer, gate)
                         : GatedMlp::ungated(builder, layer, gate));
    add_norm(Builder::name(layer, "post_mlp_layernorm"));
  }
  return builder.finish();
}

/// The converter has cut RoBERTa's unused positions off, and calls it BERT.
void translate(GgufTranslator& gguf) {
  gguf.set("type_vocab_size", gguf.metadata.integer("tokenizer.ggml.token_type_count", 1, 64));
  gguf.copy({{"attention.layer_norm_epsilon", "layer_norm_eps"}});
  gguf.rename({{"attn_output_norm", "post_attention_layernorm"},
               {"layer_output_norm", "post_mlp_layernorm"}});
}

const RegisteredFamily kFamily({{"bert", "roberta", "xlm-roberta", "camembert", "nomic_bert"},
                                build,
                                {{"bert", "bert"}, {"nomic-bert", "nomic_bert"}},
                                translate,
                                /*only_encodes=*/true});

}  // namespace
}  // namespace foveal::engine::bert
