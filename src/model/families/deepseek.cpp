// DeepSeek V2 to V3.1 and R1: MLA, a few dense layers, and then a MoE with shared experts.
// GLM-4.7-Flash is as V3, and the larger GLMs from 4.5 on have that MoE after GQA.
#include "model/families/deepseek.hpp"

#include "model/blocks/self_attention.hpp"

namespace foveal::engine::deepseek {
namespace {

std::string defaults_of(std::string_view type) {
  if (type == "deepseek_v2") {
    return R"({"rope_interleave": true, "q_lora_rank": 1536, "scoring_func": "softmax",
               "topk_method": "greedy"})";
  }
  const std::string third(kThirdRouting);
  if (type == "deepseek_v3") {
    return third + R"("rope_interleave": true, "q_lora_rank": 1536, "routed_scaling_factor": 2.5})";
  }
  const std::string glm = third + R"("rms_norm_eps": 1e-5, "first_k_dense_replace": 1,
                                     "n_shared_experts": 1, "n_group": 1, "topk_group": 1,)";
  return glm +
         (type == "glm4_moe"
              ? R"("partial_rotary_factor": 0.5})"
              : R"("rope_interleave": true, "q_lora_rank": 768, "routed_scaling_factor": 1.8})");
}

ModelSpec build(const Config& given, Loader& loader) {
  const std::string type = given.text_model_type();
  Builder builder(given, loader, defaults_of(type));
  const Config& config = builder.config;
  return build_layers(builder, [&](int64_t layer) {
    if (type == "glm4_moe") {
      builder.add(SelfAttention(builder, layer, builder.attention(),
                                {.input_bias = config.flag("attention_bias", false),
                                 .head_norms = config.flag("use_qk_norm", false)}));
    } else {
      builder.add(MlaBlock(builder, layer));
    }
  });
}

void translate(GgufTranslator& gguf) {
  if (gguf.architecture == "deepseek2") {
    translate_mla(gguf);
  } else {
    gguf.set("use_qk_norm", gguf.has_tensor("attn_q_norm.weight"));
    if (!gguf.config().has("partial_rotary_factor")) gguf.set("partial_rotary_factor", 1.0);
  }
  translate_moe(gguf);
}

const RegisteredFamily kFamily({{"deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"},
                                build,
                                {{"deepseek2", "deepseek_v2"}, {"glm4moe", "glm4_moe"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::deepseek
