// Granite: Llama with multipliers on its embeddings, scores, blocks and logits.
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::granite {
namespace {

ModelSpec build(const Config& given, Loader& loader) {
  Builder builder(given, loader);
  const Config& config = builder.config;
  AttentionSpec attention = builder.attention();
  attention.scale = config.positive("attention_multiplier", 1);
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");

  // The residual stream is kept divided by the blocks' multiplier. Only norms read it, and they
  // give the same if their epsilons are divided by its square.
  const auto residual = static_cast<float>(config.positive("residual_multiplier", 1));
  const auto adapt = [&](NormSpec& norm) { norm.epsilon /= residual * residual; };
  ModelSpec& model = builder.model;
  model.embedding_scale = static_cast<float>(config.positive("embedding_multiplier", 1)) / residual;
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    adapt(builder.add(SelfAttention(builder, layer, attention, {biased, biased})).norm);
    adapt(builder.add(GatedMlp(builder, layer, gate)).norm);
  }
  adapt(model.final_norm);
  const auto divisor = static_cast<float>(config.positive("logits_scaling", 1));
  for (float& gain : model.final_norm.gain) gain /= divisor;
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.note_interleaved_heads();
  gguf.set("attention_multiplier",
           gguf.number("attention.scale", 1 / std::sqrt(static_cast<double>(gguf.head_size()))));
  gguf.copy({{"embedding_scale", "embedding_multiplier"},
             {"residual_scale", "residual_multiplier"},
             {"logit_scale", "logits_scaling"}});
}

const RegisteredFamily kFamily({{"granite"}, build, {{"granite", "granite"}}, translate});

}  // namespace
}  // namespace foveal::engine::granite
