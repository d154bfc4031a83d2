#include "formats/gguf_names.hpp"

namespace foveal {
namespace {

/// Those that have no ending in common with their counterparts.
std::optional<std::string_view> layer_tensor(std::string_view name, std::string_view architecture) {
  if (name == "ffn_gate_up_exps.weight") {
    return architecture == "gemma4" ? "experts.gate_up_proj" : "mlp.experts.gate_up_proj";
  }
  return look_up({{"attn_sinks.weight", "self_attn.sinks"},
                  {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
                  {"ssm_a", "linear_attn.rate"},
                  {"ssm_dt.bias", "linear_attn.dt_bias"},
                  {"layer_output_scale.weight", "layer_scalar"},
                  {"ffn_gate_inp.scale", "router.scale"},
                  {"ffn_down_exps.scale", "router.per_expert_scale"}},
                 name);
}

/// Those that differ from the usual.
std::optional<std::string_view> own_module(std::string_view name, std::string_view architecture) {
  if (architecture.starts_with("gemma") && name == "ffn_norm") return "pre_feedforward_layernorm";
  if (architecture == "gpt-oss" && name == "ffn_gate_inp") return "mlp.router";
  if (architecture == "gemma4") {
    return look_up({{"ffn_gate_inp", "router.proj"},
                    {"ffn_gate_exps", "experts.gate_proj"},
                    {"ffn_up_exps", "experts.up_proj"},
                    {"ffn_down_exps", "experts.down_proj"},
                    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
                    {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
                    {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
                    {"inp_gate", "per_layer_input_gate"},
                    {"proj", "per_layer_projection"},
                    {"post_norm", "post_per_layer_input_norm"}},
                   name);
  }
  if (!architecture.starts_with("qwen35")) return std::nullopt;
  return look_up({{"attn_qkv", "linear_attn.in_proj_qkv"},
                  {"attn_gate", "linear_attn.in_proj_z"},
                  {"attn_qkv_gate", "linear_attn.in_proj_qkvz"},
                  {"ssm_beta", "linear_attn.in_proj_b"},
                  {"ssm_alpha", "linear_attn.in_proj_a"},
                  {"ssm_beta_alpha", "linear_attn.in_proj_ba"},
                  {"ssm_conv1d", "linear_attn.conv1d"},
                  {"ssm_norm", "linear_attn.norm"},
                  {"ssm_out", "linear_attn.out_proj"},
                  {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
                  {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
                  {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
                  {"ffn_down_shexp", "mlp.shared_expert.down_proj"}},
                 name);
}

std::optional<std::string_view> usual_module(std::string_view name) {
  return look_up({{"attn_norm", "input_layernorm"},
                  {"ffn_norm", "post_attention_layernorm"},
                  {"post_attention_norm", "post_attention_layernorm"},
                  {"post_ffw_norm", "post_feedforward_layernorm"},
                  {"attn_q", "self_attn.q_proj"},
                  {"attn_k", "self_attn.k_proj"},
                  {"attn_v", "self_attn.v_proj"},
                  {"attn_output", "self_attn.o_proj"},
                  {"attn_q_norm", "self_attn.q_norm"},
                  {"attn_k_norm", "self_attn.k_norm"},
                  {"attn_q_a", "self_attn.q_a_proj"},
                  {"attn_q_a_norm", "self_attn.q_a_layernorm"},
                  {"attn_q_b", "self_attn.q_b_proj"},
                  {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
                  {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
                  {"attn_kv_b", "self_attn.kv_b_proj"},
                  {"attn_k_b", "self_attn.k_b_proj"},
                  {"attn_v_b", "self_attn.v_b_proj"},
                  {"ffn_gate", "mlp.gate_proj"},
                  {"ffn_up", "mlp.up_proj"},
                  {"ffn_down", "mlp.down_proj"},
                  {"ffn_gate_inp", "mlp.gate"},
                  {"ffn_gate_exps", "mlp.experts.gate_proj"},
                  {"ffn_up_exps", "mlp.experts.up_proj"},
                  {"ffn_down_exps", "mlp.experts.down_proj"},
                  {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
                  {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
                  {"ffn_down_shexp", "mlp.shared_experts.down_proj"}},
                 name);
}

}  // namespace

std::string tensor_name(const std::string& name, const std::string& architecture) {
  if (const auto whole =
          look_up({{"token_embd.weight", "model.embed_tokens.weight"},
                   {"output_norm.weight", "model.norm.weight"},
                   {"output.weight", "lm_head.weight"},
                   {"per_layer_token_embd.weight", "model.embed_tokens_per_layer.weight"},
                   {"per_layer_model_proj.weight", "model.per_layer_model_projection.weight"},
                   {"per_layer_proj_norm.weight", "model.per_layer_projection_norm.weight"}},
                  name)) {
    return std::string(*whole);
  }
  const size_t begin = name.find('.', 4) + 1;
  const size_t end = name.rfind('.');
  if (!name.starts_with("blk.") || begin == 0) return name;
  std::string layer = "model.layers." + name.substr(4, begin - 4);
  if (const auto whole = layer_tensor(name.substr(begin), architecture))
    return layer.append(*whole);
  if (end < begin) return name;
  const std::string module = name.substr(begin, end - begin);
  auto renamed = own_module(module, architecture);
  if (!renamed) renamed = usual_module(module);
  return renamed ? layer.append(*renamed).append(name, end) : name;
}

}  // namespace foveal
