// Phi-3 to Phi-4: Llama with its projections fused, and often LongRoPE.
#include "model/blocks/mlp.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::phi3 {
namespace {

ModelSpec build(const Config& given, Loader& loader) {
  Builder builder(given, loader, R"({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096})");
  const AttentionSpec attention = builder.attention();
  const Gate gate = builder.activation("hidden_act");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    builder.add(SelfAttention(builder, layer, builder.windowed(attention, layer, true), {}));
    builder.add(GatedMlp(builder, layer, gate));
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  if (!gguf.has_tensor("ffn_gate.weight")) gguf.rename({{"ffn_up", "mlp.gate_up_proj"}});
}

const RegisteredFamily kFamily({{"phi3"}, build, {{"phi3", "phi3"}}, translate});

}  // namespace
}  // namespace foveal::engine::phi3
