// Llama 2 and 3, which SmolVLM also has, and SmolLM3, in which some layers have no position
// embedding.
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::llama {
namespace {

constexpr std::string_view kSmolLm3 = R"({
    "rope_theta": 2e6, "max_position_embeddings": 32768, "tie_word_embeddings": true,
    "num_key_value_heads": 4, "no_rope_layer_interval": 4})";

/// In spite of its name, no_rope_layers has 1 for a layer with RoPE.
bool has_rope(const Builder& builder, const std::vector<int64_t>& listed, int64_t layer) {
  if (layer < std::ssize(listed)) return listed[layer] != 0;
  return (layer + 1) % builder.size("no_rope_layer_interval") != 0;
}

ModelSpec build(const Config& given, Loader& loader) {
  const bool smol = given.text_model_type() == "smollm3";
  Builder builder(given, loader, smol ? kSmolLm3 : "{}");
  const Config& config = builder.config;
  const AttentionSpec usual = builder.attention();
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  const std::vector<int64_t> rope_layers = config.integers("no_rope_layers");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const bool nope = smol && !has_rope(builder, rope_layers, layer);
    AttentionSpec attention =
        builder.windowed(usual, layer, nope && config.flag("use_sliding_window", false));
    if (nope) attention.rope = Rope::none();
    builder.add(SelfAttention(builder, layer, attention, {biased, biased}));
    builder.add(GatedMlp(builder, layer, gate));
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  if (gguf.config().has("sliding_window")) gguf.set("model_type", "mistral");
  if (gguf.size("expert_count", 0) > 0) gguf.set("model_type", "mixtral");
  gguf.note_interleaved_heads();
}

const RegisteredFamily kFamily({{"llama", "smollm3", "idefics3", "smolvlm"},
                                build,
                                {{"llama", "llama"}, {"smollm3", "smollm3"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::llama
