// DeepSeek V3.2 and GLM-5: V3, where an indexer chooses the keys that each token reads (DSA). From
// GLM-5.2 on, most layers take the choice of the layer before.
#include "model/families/deepseek.hpp"

namespace foveal::engine::deepseek_v32 {
namespace {

/// For each layer, F if it has an indexer and S if it shares one.
std::string indexer_pattern(const Builder& builder) {
  const Config& config = builder.config;
  const std::string key = config.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  if (config.is_text(key)) return config.text(key);
  std::string pattern;
  for (const std::string& type : config.texts(key))
    pattern += type == "full" ? 'F' : type == "shared" ? 'S' : '?';
  const int64_t period = std::max<int64_t>(config.integer("index_topk_freq", 0, INT32_MAX, 1), 1);
  const int64_t first = config.integer("index_skip_topk_offset", 0, INT32_MAX, 2);
  for (int64_t layer = 0; !config.has(key) && layer < builder.layers; ++layer) {
    pattern += std::max<int64_t>(layer - first + 1, 0) % period == 0 ? 'F' : 'S';
  }
  return pattern;
}

ModelSpec build(const Config& given, Loader& loader) {
  const bool is_glm = given.text_model_type() == "glm_moe_dsa";
  Builder builder(given, loader,
                  std::string(deepseek::kThirdRouting) +
                      R"("rope_interleave": true, "routed_scaling_factor": 2.5,
                         "first_k_dense_replace": 3, "n_shared_experts": 1,)" +
                      (is_glm ? R"("q_lora_rank": 2048, "index_n_heads": 32, "n_group": 1,
                                   "topk_group": 1, "rms_norm_eps": 1e-5})"
                              : R"("q_lora_rank": 1536, "index_n_heads": 64})"));
  const std::string pattern = indexer_pattern(builder);
  if (std::ssize(pattern) < builder.layers || pattern[0] != 'F' ||
      pattern.find_first_not_of("FS") != pattern.npos) {
    builder.config.refuse("each layer's indexer must be full or shared, and the first's full");
  }
  return deepseek::build_layers(builder, [&](int64_t layer) {
    builder.add(MlaBlock(builder, layer))
        .make_sparse(builder, layer, layer == builder.layers || pattern[layer] == 'F', is_glm);
  });
}

/// Files of GLM-5.2 may have tensors for the layers that share, and the first ones name no types.
void translate_sharing(GgufTranslator& gguf) {
  const std::string types = gguf.key("attention.indexer.types");
  if (!gguf.metadata.has(types)) {
    if (gguf.size("context_length", 0) < 1 << 20) return;
    gguf.set("index_topk_freq", int64_t{4});
    return gguf.set("index_skip_topk_offset", int64_t{3});
  }
  std::string pattern;
  for (const bool is_full : gguf.metadata.flags(types)) pattern += is_full ? 'F' : 'S';
  gguf.set("index_topk_pattern", pattern);
}

void translate(GgufTranslator& gguf) {
  const std::string type = gguf.config().text("model_type");
  deepseek::translate_mla(gguf);
  deepseek::translate_moe(gguf);
  gguf.set("model_type", type);
  if (type == "glm_moe_dsa") translate_sharing(gguf);
  gguf.copy({{"attention.indexer.head_count", "index_n_heads"},
             {"attention.indexer.key_length", "index_head_dim"},
             {"attention.indexer.top_k", "index_topk"}});
  gguf.rename({{"indexer.k_norm", "self_attn.indexer.k_norm"},
               {"indexer.proj", "self_attn.indexer.weights_proj"},
               {"indexer.attn_k", "self_attn.indexer.wk"},
               {"indexer.attn_q_b", "self_attn.indexer.wq_b"}});
}

const RegisteredFamily kFamily({{"deepseek_v32", "glm_moe_dsa"},
                                build,
                                {{"deepseek32", "deepseek_v32"}, {"glm-dsa", "glm_moe_dsa"}},
                                translate});

}  // namespace
}  // namespace foveal::engine::deepseek_v32
