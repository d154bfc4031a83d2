// Qwen3-Next, Qwen3.5 and later models of that architecture: most layers are Gated DeltaNet, and
// attention has a gate on its output and rotates only part of each head.
#include "model/families/qwen3_5.hpp"

#include "model/blocks/gated_delta.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal::engine::qwen3_5 {

void add_moe(Builder& builder, int64_t layer, Gate gate) {
  MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", builder.experts()));
  moe.routing.normalized =
      builder.model_type.starts_with("qwen3_5") || builder.config.flag("norm_topk_prob", true);
  moe.load_experts(builder, layer, builder.size("moe_intermediate_size"), gate);
  moe.shared.emplace(builder, layer, "mlp.shared_expert",
                     builder.size("shared_expert_intermediate_size"), gate);
  moe.shared_gate = builder.loader.linear(Builder::name(layer, "mlp.shared_expert_gate"), 1,
                                          builder.width, false, Loader::Precision::kExact);
}

/// GGUF has 1 added to them. So has MLX, which shows only in how it lays out convolutions.
bool has_shifted_norms(const Config& config, Loader& loader) {
  const std::string taps = Builder::name(0, "linear_attn.conv1d.weight");
  return config.flag("norms_shifted", false) ||
         (loader.has(taps) && loader.find(taps).shape.size() == 3 &&
          loader.find(taps).shape[2] == 1);
}

void translate(GgufTranslator& gguf) {
  gguf.set("norms_shifted", true);
  gguf.set("value_heads_tiled", gguf.architecture != "qwen3next");
  if (!gguf.config().has("partial_rotary_factor")) gguf.set("partial_rotary_factor", 1.0);
  gguf.set("linear_value_head_dim",
           gguf.size("ssm.inner_size") / std::max<int64_t>(gguf.size("ssm.time_step_rank"), 1));
  gguf.copy({{"ssm.conv_kernel", "linear_conv_kernel_dim"},
             {"ssm.state_size", "linear_key_head_dim"},
             {"ssm.group_count", "linear_num_key_heads"},
             {"ssm.time_step_rank", "linear_num_value_heads"},
             {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}});
  gguf.add_layers_with("ssm_a", "linear_attention");
  gguf.rename({{"attn_qkv", "linear_attn.in_proj_qkv"},
               {"attn_gate", "linear_attn.in_proj_z"},
               {"attn_qkv_gate", "linear_attn.in_proj_qkvz"},
               {"ssm_in", "linear_attn.in_proj_qkvz"},
               {"ssm_ba", "linear_attn.in_proj_ba"},
               {"ssm_beta", "linear_attn.in_proj_b"},
               {"ssm_alpha", "linear_attn.in_proj_a"},
               {"ssm_beta_alpha", "linear_attn.in_proj_ba"},
               {"ssm_conv1d", "linear_attn.conv1d"},
               {"ssm_norm", "linear_attn.norm"},
               {"ssm_out", "linear_attn.out_proj"},
               {"ssm_a", "linear_attn.rate"},
               {"ssm_dt.bias", "linear_attn.dt_bias"},
               {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
               {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
               {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
               {"ffn_down_shexp", "mlp.shared_expert.down_proj"}});
}

namespace {

void name_head_as_a_layer(Builder& builder) {
  const auto own = [&](std::string_view module) { return Builder::name(builder.layers, module); };
  builder.loader.rename({{"mtp.layers.0.", own("")},
                         {"mtp.fc.", own("eh_proj.")},
                         {"mtp.pre_fc_norm_embedding.", own("enorm.")},
                         {"mtp.pre_fc_norm_hidden.", own("hnorm.")},
                         {"mtp.norm.", own("shared_head.norm.")}});
}

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text_model_type();
  const bool sparse = type == "qwen3_next" || type.starts_with("qwen3_5_moe");
  Builder builder(given, loader, R"({
      "head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768,
      "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
      "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})",
                  has_shifted_norms(given, loader) ? 0.0F : 1.0F);
  AttentionSpec attention = builder.attention();
  builder.model.images.have_grid_positions = type != "qwen3_next";
  if (type != "qwen3_next") interleave_axes(builder.config, {11, 11, 10}, attention.rope);
  const bool biased = builder.config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  if (gate.kind != Gate::kSilu) builder.config.refuse("hidden_act must be silu");
  const auto add_layer = [&](int64_t layer) {
    const bool usual = (layer + 1) % builder.size("full_attention_interval") != 0;
    if (layer < builder.layers && builder.is_of_type(layer, "linear_attention", usual)) {
      builder.add(GatedDelta(builder, layer));
    } else {
      builder.add(SelfAttention(builder, layer, attention,
                                {.input_bias = biased,
                                 .output_bias = biased,
                                 .head_norms = true,
                                 .gated = true,
                                 .fused_name = "linear_attn.in_proj_qkv"}));  // one name in GGUF
    }
    if (sparse && !loader.has(Builder::name(layer, "mlp.down_proj.weight"))) {
      add_moe(builder, layer, gate);
    } else {
      builder.add(GatedMlp(builder, layer, gate));
    }
  };
  for (int64_t layer = 0; layer < builder.layers; ++layer) add_layer(layer);
  name_head_as_a_layer(builder);
  builder.add_draft_head(add_layer);
  return builder.finish();
}

const RegisteredFamily kFamily(
    {{"qwen3_next", "qwen3_5", "qwen3_5_moe"},
     build,
     {{"qwen3next", "qwen3_next"}, {"qwen35", "qwen3_5_text"}, {"qwen35moe", "qwen3_5_moe_text"}},
     translate});

}  // namespace
}  // namespace foveal::engine::qwen3_5
