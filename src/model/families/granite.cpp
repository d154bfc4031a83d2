// Granite: Llama with multipliers on its embeddings, scores, blocks and logits. In Granite 4, most
// layers may be Mamba-2, and the MLP may be a shared expert beside routed ones.
#include "model/blocks/mamba2.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::granite {
namespace {

Block& add_hybrid_mlp(Builder& builder, int64_t layer, Gate gate) {
  GatedMlp shared(builder, layer, "shared_mlp", builder.size("shared_intermediate_size", 1024),
                  gate);
  const int64_t experts = builder.config.integer("num_local_experts", 0, kMaxModelSize, 8);
  if (experts == 0) {
    shared.norm = builder.norm(layer, "post_attention_layernorm");
    return builder.add(std::move(shared));
  }
  MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", experts));
  moe.routing.normalized = true;
  moe.load_experts(builder, layer, builder.size("intermediate_size"), gate);
  moe.shared = std::move(shared);
  return moe;
}

ModelSpec build(const Config& given, Loader& loader) {
  const bool hybrid = given.text_model_type() == "granitemoehybrid";
  if (hybrid) {
    loader.rename({{"block_sparse_moe", "mlp"},
                   {"mlp.router.layer", "mlp.gate"},
                   {".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"},
                   {".mlp.output_linear", ".mlp.experts.down_proj"},
                   {"shared_mlp.input_linear", "shared_mlp.gate_up_proj"},
                   {"shared_mlp.output_linear", "shared_mlp.down_proj"}});
  }
  Builder builder(given, loader, R"({"num_experts_per_tok": 2})");
  const Config& config = builder.config;
  AttentionSpec attention = builder.attention();
  attention.scale = config.positive("attention_multiplier", 1);
  if (hybrid && config.text("position_embedding_type", "") != "rope") attention.rope = Rope::none();
  const bool biased = config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");

  // The residual stream is kept divided by the blocks' multiplier. Only norms read it, and they
  // give the same if their epsilons are divided by its square.
  const auto residual = static_cast<float>(config.positive("residual_multiplier", 1));
  const auto adapt = [&](NormSpec& norm) { norm.epsilon /= residual * residual; };
  ModelSpec& model = builder.model;
  model.embedding_scale = static_cast<float>(config.positive("embedding_multiplier", 1)) / residual;
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    if (hybrid && builder.is_of_type(layer, "linear_attention", true)) {
      adapt(builder.add(Mamba2(builder, layer)).norm);
    } else {
      adapt(builder.add(SelfAttention(builder, layer, attention, {biased, biased})).norm);
    }
    adapt(hybrid ? add_hybrid_mlp(builder, layer, gate).norm
                 : builder.add(GatedMlp(builder, layer, gate)).norm);
  }
  adapt(model.final_norm);
  const auto divisor = static_cast<float>(config.positive("logits_scaling", 1));
  for (float& gain : model.final_norm.gain) gain /= divisor;
  return builder.finish();
}

void translate_hybrid(GgufTranslator& gguf) {
  const bool has_rope = gguf.metadata.flag(gguf.key("rope.scaling.finetuned"), true);
  gguf.set("position_embedding_type", std::string(has_rope ? "rope" : "nope"));
  gguf.set("num_local_experts", gguf.size("expert_count", 0));
  gguf.set("mamba_conv_bias", gguf.has_tensor("ssm_conv1d.bias"));
  gguf.set("mamba_proj_bias", gguf.has_tensor("ssm_in.bias"));
  gguf.set("mamba_d_head",
           gguf.size("ssm.inner_size") / std::max<int64_t>(gguf.size("ssm.time_step_rank"), 1));
  gguf.copy({{"ssm.conv_kernel", "mamba_d_conv"},
             {"ssm.state_size", "mamba_d_state"},
             {"ssm.group_count", "mamba_n_groups"},
             {"ssm.time_step_rank", "mamba_n_heads"},
             {"expert_shared_feed_forward_length", "shared_intermediate_size"}});
  gguf.add_layers_with("ssm_a", "linear_attention");
  gguf.rename({{"ssm_in", "mamba.in_proj"},
               {"ssm_conv1d", "mamba.conv1d"},
               {"ssm_dt.bias", "mamba.dt_bias"},
               {"ssm_a", "mamba.rate"},
               {"ssm_d", "mamba.D"},
               {"ssm_norm", "mamba.norm"},
               {"ssm_out", "mamba.out_proj"},
               {"ffn_gate", "shared_mlp.gate_proj"},
               {"ffn_up", "shared_mlp.up_proj"},
               {"ffn_down", "shared_mlp.down_proj"},
               {"ffn_gate_shexp", "shared_mlp.gate_proj"},
               {"ffn_up_shexp", "shared_mlp.up_proj"},
               {"ffn_down_shexp", "shared_mlp.down_proj"}});
}

void translate(GgufTranslator& gguf) {
  gguf.note_interleaved_heads();
  gguf.set("attention_multiplier",
           gguf.number("attention.scale", 1 / std::sqrt(static_cast<double>(gguf.head_size()))));
  gguf.copy({{"embedding_scale", "embedding_multiplier"},
             {"residual_scale", "residual_multiplier"},
             {"logit_scale", "logits_scaling"}});
  if (gguf.architecture == "granitehybrid") translate_hybrid(gguf);
}

const RegisteredFamily kFamily({{"granite", "granitemoehybrid"},
                                build,
                                {{"granite", "granite"}, {"granitehybrid", "granitemoehybrid"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::granite
