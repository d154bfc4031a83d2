// DeepSeek V4: compressed attention and a MoE, each within hyper-connections. In the first layers a
// token's id chooses its experts. Tensors keep DeepSeek's own names, as transformers saves them.
#include "model/blocks/compressed_attention.hpp"
#include "model/blocks/hyper_connection.hpp"
#include "model/blocks/moe.hpp"
#include "model/families/deepseek.hpp"

namespace foveal::engine::deepseek_v4 {
namespace {

/// Only the layers with compressed keys are scaled.
Rope rope_of(const Builder& builder, bool compresses) {
  const Config& config = builder.config;
  std::optional<Config> settings = rope_settings(config);
  if (settings && settings->has("compress")) {
    settings = settings->object(compresses ? "compress" : "main");
  } else if (!compresses) {
    settings.reset();
  } else if (settings && settings->has("rope_theta")) {
    config.refuse("rope_parameters has a rope_theta, so it must be divided into main and compress");
  }
  const bool has_share =
      settings.value_or(config).has("partial_rotary_factor") || config.has("partial_rotary_factor");
  Rope rope = read_rope(
      config, settings, config.positive(compresses ? "compress_rope_theta" : "rope_theta"),
      config.integer(has_share ? "head_dim" : "qk_rope_head_dim", 1, kMaxHeadSize));
  rope.magnitude = settings ? settings->number("attention_factor", 1) : 1;
  return rope;
}

void add_attention(Builder& builder, int64_t layer) {
  constexpr std::string_view kSparse = "compressed_sparse_attention";
  const Config& config = builder.config;
  const std::vector<std::string> types = config.texts("layer_types");
  const std::vector<int64_t> ratios = config.integers("compress_ratios");
  if (layer >= std::max(std::ssize(types), std::ssize(ratios))) {
    config.refuse("neither layer_types nor compress_ratios has an entry for each layer");
  }
  const bool is_typed = layer < std::ssize(types);
  const int64_t ratio = !is_typed ? ratios[layer]
                        : types[layer] == "sliding_attention"
                            ? 0
                            : config.object("compress_rates").integer(types[layer], 1, INT32_MAX);
  builder.add(CompressedAttention(builder, layer, rope_of(builder, ratio != 0), ratio,
                                  is_typed ? types[layer] == kSparse : ratio == 4));
}

void add_moe(Builder& builder, int64_t layer) {
  const Config& config = builder.config;
  Loader& loader = builder.loader;
  if (config.text("scoring_func") != "sqrtsoftplus" ||
      config.text("hidden_act", "silu") != "silu") {
    config.refuse("scoring_func must be sqrtsoftplus, and hidden_act silu");
  }
  const int64_t experts = builder.size("n_routed_experts");
  MoeBlock& moe = builder.add(MoeBlock(builder, layer, "mlp.gate", experts));
  moe.routing.scoring = Routing::kRootSoftplus;
  moe.routing.normalized = true;
  moe.routing.scale = static_cast<float>(config.positive("routed_scaling_factor"));
  const std::string router = Builder::name(layer, "mlp.gate.");
  if (loader.has(router + "tid2eid")) {
    const auto table = loader.integers(
        router + "tid2eid", {builder.model.vocabulary(), moe.routing.chosen}, {0, experts});
    moe.token_experts.assign(table.begin(), table.end());
    loader.skip(router + "bias");
  } else {
    moe.routing_bias = loader.floats(router + "bias", {experts});
  }
  const Gate gate{Gate::kClampedSilu, 1, static_cast<float>(config.positive("swiglu_limit"))};
  const int64_t inner = builder.size("moe_intermediate_size");
  moe.load_experts(builder, layer, inner, gate);
  moe.shared.emplace(builder, layer, "mlp.shared_experts", inner, gate);
}

ModelSpec build(const Config& given, Loader& loader) {
  loader.rename({{"^layers.", "model.layers."},
                 {"^embed.", "model.embed_tokens."},
                 {"^norm.", "model.norm."},
                 {"^head.", "lm_head."},
                 {"^hc_head_", "model.hc_head.hc_"},
                 {".attn_norm.", ".input_layernorm."},
                 {".ffn_norm.", ".post_attention_layernorm."},
                 {".ffn.", ".mlp."},
                 {".w1.", ".gate_proj."},
                 {".w2.", ".down_proj."},
                 {".w3.", ".up_proj."},
                 {".kv_norm.", ".norm."}});
  if (!loader.is_gguf()) loader.rename({{".scale", ".weight_scale"}});
  Builder builder(given, loader, R"({
      "head_dim": 512, "qk_rope_head_dim": 64, "rope_interleave": true, "rope_theta": 1e4,
      "compress_rope_theta": 16e4, "sliding_window": 128, "hc_mult": 4, "hc_sinkhorn_iters": 20,
      "hc_eps": 1e-6, "swiglu_limit": 10, "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5,
      "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}})");
  builder.model.streams = builder.config.integer("hc_mult", 2, StreamBalance::kMostStreams);
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    add_attention(builder, layer);
    builder.add(ManifoldConnection(builder, Builder::name(layer, "hc_attn_"), builder.take_last()));
    add_moe(builder, layer);
    builder.add(ManifoldConnection(builder, Builder::name(layer, "hc_ffn_"), builder.take_last()));
  }
  builder.model.collapse =
      std::make_unique<ManifoldConnection>(builder, "model.hc_head.hc_", nullptr);
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  deepseek::translate_moe(gguf);
  gguf.set("scoring_func", "sqrtsoftplus");
  gguf.set("swiglu_limit", gguf.number_in(0, "swiglu_clamp_exp"));
  gguf.copy({{"attention.q_lora_rank", "q_lora_rank"},
             {"attention.indexer.head_count", "index_n_heads"},
             {"attention.indexer.key_length", "index_head_dim"},
             {"attention.indexer.top_k", "index_topk"},
             {"attention.output_group_count", "o_groups"},
             {"attention.output_lora_rank", "o_lora_rank"},
             {"attention.compress_ratios", "compress_ratios"},
             {"attention.compress_rope_freq_base", "compress_rope_theta"},
             {"hyper_connection.count", "hc_mult"},
             {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"},
             {"hyper_connection.epsilon", "hc_eps"}});
  gguf.rename({{"attn_q_a", "attn.wq_a"},
               {"attn_q_a_norm", "attn.q_norm"},
               {"attn_q_b", "attn.wq_b"},
               {"attn_kv", "attn.wkv"},
               {"attn_kv_a_norm", "attn.norm"},
               {"attn_output_a", "attn.wo_a"},
               {"attn_output_b", "attn.wo_b"},
               {"indexer.proj", "attn.indexer.weights_proj"},
               {"indexer.attn_q_b", "attn.indexer.wq_b"},
               {"attn_sinks.weight", "attn.attn_sink"},
               {"exp_probs_b.bias", "mlp.gate.bias"},
               {"ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"}});
  const Renames of_compressor{
      {"kv", "wkv"}, {"gate", "wgate"}, {"norm", "norm"}, {"ape.weight", "ape"}};
  gguf.rename("attn_compressor_", "attn.compressor.", of_compressor);
  gguf.rename("indexer_compressor_", "attn.indexer.compressor.", of_compressor);
  const Renames of_connection{
      {"fn.weight", "fn"}, {"base.weight", "base"}, {"scale.weight", "scale"}};
  gguf.rename("hc_attn_", "hc_attn_", of_connection);
  gguf.rename("hc_ffn_", "hc_ffn_", of_connection);
  gguf.rename("output_hc_", "hc_head_", of_connection);
}

const RegisteredFamily kFamily({{"deepseek_v4"}, build, {{"deepseek4", "deepseek_v4"}}, translate});

}  // namespace
}  // namespace foveal::engine::deepseek_v4
