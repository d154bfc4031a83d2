// Mistral is Llama with a sliding window. Mixtral has experts, and Ministral 3 scales its queries
// up with their position. In GGUF, the first two are of the architecture llama.
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::mistral {
namespace {

std::string defaults_of(std::string_view type) {
  const std::string own =
      type == "mixtral" ? R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2,)"
      : type == "ministral3" ? R"({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "head_dim": 128,)"
                             : R"({"sliding_window": 4096,)";
  return own + R"("num_key_value_heads": 8, "max_position_embeddings": 131072})";
}

/// The scale goes with the cosines and sines, so it needs every feature to turn.
void add_query_growth(const Config& config, AttentionSpec& attention) {
  const std::optional<Config> settings = rope_settings(config);
  Rope& rope = attention.rope;
  if (!settings || !settings->has("llama_4_scaling_beta")) return;
  if (2 * std::ssize(rope.frequencies) != attention.heads.head_size) {
    config.refuse("llama_4_scaling_beta is not supported with a partial_rotary_factor");
  }
  rope.query_growth = settings->number("llama_4_scaling_beta");
  rope.original_context = settings->integer("original_max_position_embeddings", 1, INT32_MAX);
}

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text_model_type();
  const bool sparse = type == "mixtral";
  if (sparse) {
    loader.rename({{"block_sparse_moe", "mlp"},
                   {".w1.", ".gate_proj."},
                   {".w2.", ".down_proj."},
                   {".w3.", ".up_proj."}});
  }
  Builder builder(given, loader, defaults_of(type));
  AttentionSpec attention = builder.attention();
  if (type == "ministral3") add_query_growth(builder.config, attention);
  const bool biased = builder.config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    builder.add(
        SelfAttention(builder, layer, builder.windowed(attention, layer, true), {biased, biased}));
    if (!sparse) {
      builder.add(GatedMlp(builder, layer, gate));
      continue;
    }
    MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", builder.experts()));
    moe.routing.normalized = true;
    moe.load_experts(builder, layer, builder.size("intermediate_size"), gate);
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.note_interleaved_heads();
  gguf.copy({{"attention.temperature_scale", "rope_scaling/llama_4_scaling_beta"}});
}

const RegisteredFamily kFamily({{"mistral", "mistral3", "ministral3", "mixtral"},
                                build,
                                {{"mistral3", "ministral3"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::mistral
