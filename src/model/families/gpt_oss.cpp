// gpt-oss: an attention sink for each head, every other layer a window, and a MoE with biases.
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::gpt_oss {
namespace {

/// Safetensors keep gate and up as alternating rows, in MXFP4 or else transposed.
void load_fused_experts(Builder& builder, int64_t layer, int64_t inner, Gate gate, MoeBlock& moe) {
  Loader& loader = builder.loader;
  const int64_t count = moe.router.outputs();
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto load = [&](std::string_view module, int64_t outputs, int64_t inputs, int64_t part,
                          int64_t parts) {
      const std::string name = Builder::name(layer, "mlp.experts.").append(module);
      const bool packed = loader.has(name + "_blocks");
      if (!packed) loader.row(name, {count, inputs, parts * outputs});  // refuses all but floats
      const StoredMatrix all =
          packed ? loader.matrix(name, {count, parts * outputs, inputs}, expert)
                 : transposed(loader.matrix(name, {count, inputs, parts * outputs}, expert));
      Row bias = loader.row(name + "_bias", {count, parts * outputs}, expert).from(part);
      bias.stride *= parts;
      return loader.projection(all.part_of_each(outputs, part, 1), bias);
    };
    const int64_t width = builder.width;
    moe.gate_and_up.push_back(
        {{load("gate_up_proj", inner, width, 0, 2), load("gate_up_proj", inner, width, 1, 2)},
         gate});
    moe.down.emplace_back(load("down_proj", width, inner, 0, 1));
  }
}

ModelSpec build(const Config& given, Loader& loader) {
  Builder builder(given, loader, R"({
      "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
      "max_position_embeddings": 131072, "num_experts_per_tok": 4,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})");
  const Config& config = builder.config;
  const AttentionSpec full = builder.attention();
  const bool biased = config.flag("attention_bias", true);
  const int64_t inner = builder.size("intermediate_size");
  const Gate gate{Gate::kClampedSilu, static_cast<float>(config.positive("swiglu_alpha", 1.702)),
                  static_cast<float>(config.positive("swiglu_limit", 7)), 1};
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    const AttentionSpec attention = builder.windowed(full, layer, layer % 2 == 0);
    builder.add(SelfAttention(builder, layer, attention, {biased, biased})).sinks =
        loader.floats(Builder::name(layer, "self_attn.sinks"), {full.heads.query_heads});

    MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.router", builder.experts(), true));
    moe.routing.normalized = true;
    if (loader.has(Builder::name(layer, "mlp.experts.gate_proj.weight"))) {
      moe.load_experts(builder, layer, inner, gate);
    } else {
      load_fused_experts(builder, layer, inner, gate, moe);
    }
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.set("intermediate_size", gguf.size("expert_feed_forward_length"));
  if (!gguf.has("rope.scaling.yarn_truncate")) gguf.set("rope_scaling/truncate", false);
  gguf.rename({{"attn_sinks.weight", "self_attn.sinks"}, {"ffn_gate_inp", "mlp.router"}});
}

const RegisteredFamily kFamily({{"gpt_oss"}, build, {{"gpt-oss", "gpt_oss"}}, translate});

}  // namespace
}  // namespace foveal::engine::gpt_oss
