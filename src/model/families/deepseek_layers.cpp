// The layers of DeepSeek V2 and V3, which several families share, and their GGUF names.
#include "model/blocks/moe.hpp"
#include "model/families/deepseek.hpp"

namespace foveal::engine::deepseek {
namespace {

void add_moe(Builder& builder, int64_t layer, int64_t experts, Gate gate) {
  const Config& config = builder.config;
  const std::string scoring = config.text("scoring_func");
  const std::string method = config.text("topk_method");
  if (scoring != "softmax" && scoring != "sigmoid") {
    config.refuse("scoring_func is '", scoring, "', but must be softmax or sigmoid");
  }
  if (method != "greedy" && method != "group_limited_greedy" && method != "noaux_tc") {
    config.refuse("topk_method is '", method,
                  "', but must be greedy, group_limited_greedy or noaux_tc");
  }
  MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", experts));
  Routing& routing = moe.routing;
  routing.scoring = scoring == "sigmoid" ? Routing::kSigmoid : Routing::kSoftmax;
  routing.normalized = config.flag("norm_topk_prob", false);
  routing.scale = static_cast<float>(config.positive("routed_scaling_factor", 1));
  if (method == "noaux_tc") {
    moe.routing_bias =
        builder.loader.floats(Builder::name(layer, "mlp.gate.e_score_correction_bias"), {experts});
  }
  if (method != "greedy") {
    routing.groups = config.integer("n_group", 1, experts);
    routing.kept_groups = config.integer("topk_group", 1, routing.groups);
    if (experts % routing.groups != 0 ||
        experts / routing.groups * routing.kept_groups < routing.chosen) {
      config.refuse("n_group must divide the experts, and topk_group keep enough to choose from");
    }
  }
  const int64_t inner = builder.size("moe_intermediate_size");
  moe.load_experts(builder, layer, inner, gate);
  if (const int64_t shared = config.integer("n_shared_experts", 0, kMaxModelSize / inner, 0)) {
    moe.shared.emplace(builder, layer, "mlp.shared_experts", shared * inner, gate);
  }
}

}  // namespace

ModelSpec build_layers(Builder& builder, const std::function<void(int64_t)>& add_attention) {
  const Config& config = builder.config;
  const Gate gate = builder.activation("hidden_act");
  const int64_t experts = config.integer("n_routed_experts", 0, kMaxModelSize, 0);
  const int64_t dense_layers = config.integer("first_k_dense_replace", 0, kMaxModelSize, 0);
  const std::vector<std::string> listed = config.texts("mlp_layer_types");
  const auto add_layer = [&](int64_t layer) {
    add_attention(layer);
    const bool sparse =
        layer < std::ssize(listed)
            ? listed[layer] == "sparse"
            : layer >= dense_layers && layer % builder.size("moe_layer_freq", 1) == 0;
    if (experts > 0 && sparse) {
      add_moe(builder, layer, experts, gate);
    } else {
      builder.add(GatedMlp(builder, layer, gate));
    }
  };
  for (int64_t layer = 0; layer < builder.layers; ++layer) add_layer(layer);
  builder.add_draft_head(add_layer);
  return builder.finish();
}

void translate_mla(GgufTranslator& gguf) {
  const int64_t rope_size = gguf.size("rope.dimension_count");
  const std::string split = gguf.has("attention.key_length_mla") ? "_mla" : "";
  gguf.set("partial_rotary_factor", nullptr);
  gguf.set("qk_rope_head_dim", rope_size);
  gguf.set("qk_nope_head_dim", gguf.size("attention.key_length" + split) - rope_size);
  gguf.set("v_head_dim", gguf.size("attention.value_length" + split));
  gguf.set("kv_lora_rank", gguf.size("attention.kv_lora_rank"));
  gguf.set("q_lora_rank", gguf.size("attention.q_lora_rank", 0));
  if (gguf.has_tensor("exp_probs_b.bias")) gguf.set("model_type", "deepseek_v3");
  gguf.rename({{"attn_q_a", "self_attn.q_a_proj"},
               {"attn_q_a_norm", "self_attn.q_a_layernorm"},
               {"attn_q_b", "self_attn.q_b_proj"},
               {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
               {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
               {"attn_kv_b", "self_attn.kv_b_proj"},
               {"attn_k_b", "self_attn.k_b_proj"},
               {"attn_v_b", "self_attn.v_b_proj"}});
}

void translate_moe(GgufTranslator& gguf) {
  const int64_t experts = gguf.size("expert_count", 0);
  gguf.set("n_routed_experts", experts);
  gguf.copy({{"expert_shared_count", "n_shared_experts"},
             {"leading_dense_block_count", "first_k_dense_replace"},
             {"expert_weights_scale", "routed_scaling_factor"},
             {"expert_weights_norm", "norm_topk_prob"}});

  const bool corrected = gguf.has_tensor("exp_probs_b.bias");
  const int64_t gating = gguf.size("expert_gating_func", corrected ? 2 : 1);
  gguf.set("scoring_func", gating == 1   ? "softmax"
                           : gating == 2 ? "sigmoid"
                                         : std::to_string(gating));
  gguf.set("topk_method", corrected ? "noaux_tc" : "group_limited_greedy");
  // Older files omit the groups. V2 and V3, known by their depth, keep 3 and 4 of 8.
  const bool v2 = gguf.layers() == 60 && experts == 160;
  const bool v3 = gguf.layers() == 61 && experts == 256;
  const int64_t kept = v2 ? 3 : v3 ? 4 : 1;
  gguf.set("n_group", std::max<int64_t>(gguf.size("expert_group_count", v2 || v3 ? 8 : 1), 1));
  gguf.set("topk_group", std::max<int64_t>(gguf.size("expert_group_used_count", kept), 1));

  gguf.rename({{"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
               {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
               {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
               {"ffn_down_shexp", "mlp.shared_experts.down_proj"}});
}

}  // namespace foveal::engine::deepseek
