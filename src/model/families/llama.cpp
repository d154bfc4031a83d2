// Llama 2 and 3, and Mistral, which adds a sliding window.
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::llama {
namespace {

ModelSpec build(const Config& config, Loader& loader) {
  constexpr std::string_view kMistral =
      R"({"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072})";
  const bool mistral = config.text("model_type").starts_with("mistral");
  Builder builder(config, loader, mistral ? kMistral : "{}");
  const AttentionSpec attention = builder.attention();
  const bool biased = builder.config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    builder.add(SelfAttention(builder, layer, builder.windowed(attention, layer, mistral),
                              {biased, biased}));
    builder.add(GatedMlp(builder, layer, gate));
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  if (gguf.size("expert_count", 0) > 0) {
    gguf.metadata.refuse("the architecture 'llama' with experts (Mixtral) is not supported");
  }
  if (gguf.config().has("sliding_window")) gguf.set("model_type", "mistral");
  gguf.set("rope_interleave", true);
}

const RegisteredFamily kFamily({{"llama", "mistral"}, build, {{"llama", "llama"}}, translate});

}  // namespace
}  // namespace foveal::engine::llama
