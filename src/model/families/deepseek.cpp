// DeepSeek V2 to V3.1 and R1: latent attention, a few dense layers, then routed and shared experts.
#include "model/blocks/latent_attention.hpp"
#include "model/builder.hpp"

namespace foveal {
namespace {

constexpr double kInnerEpsilon = 1e-6;  // whatever rms_norm_eps is

LatentGeometry& add_geometry(Builder& builder) {
  const Config& config = builder.config;
  const auto size = [&](const char* key) { return config.integer(key, 1, kMaxHeadSize); };
  const int64_t heads = config.integer("num_attention_heads", 1, kMaxModelSize / kMaxHeadSize);
  const int64_t latent = size("kv_lora_rank");
  const Heads expanded{heads, heads, size("qk_nope_head_dim"), size("v_head_dim"),
                       size("qk_rope_head_dim")};
  const RotaryScheme rotary = read_rotary(config, rotary_settings(config),
                                          config.positive("rope_theta", 10000), expanded.rope_size);
  const auto key_size = static_cast<double>(expanded.head_size + expanded.rope_size);
  const Geometry::Settings settings{
      .shape = {.heads = {heads, 1, latent, latent, expanded.rope_size}, .latent = true},
      .rotary = rotary,
      .scale = rotary.softmax_factor / std::sqrt(key_size)};
  return builder.group(std::make_unique<LatentGeometry>(settings, expanded));
}

/// Newer GGUF files split kv_b_proj, and keep the keys' half transposed.
void load_heads(Loader& loader, const std::string& prefix, LatentAttention& block) {
  const int64_t heads = block.geometry.heads().query_heads;
  const int64_t latent = block.geometry.heads().head_size;
  const int64_t key_size = block.geometry.expanded().heads.head_size;
  const int64_t value_size = block.geometry.expanded().heads.value_size;
  const auto declare = [&](const StoredMatrix& matrix) {
    return loader.declare({loader.projection(matrix, {}, Loader::Precision::kHigh)});
  };
  for (int64_t head = 0; head < heads; ++head) {
    if (loader.has(prefix + "kv_b_proj.weight")) {
      const int64_t size = key_size + value_size;
      const StoredMatrix all = loader.matrix(prefix + "kv_b_proj.weight", {heads * size, latent});
      block.key_down.push_back(Loader::declare_transposed(all.part(head * size, key_size)));
      block.key_up.push_back(declare(all.part(head * size, key_size)));
      block.value_up.push_back(declare(all.part(head * size + key_size, value_size)));
    } else {
      const StoredMatrix keys =
          loader.matrix(prefix + "k_b_proj.weight", {heads, latent, key_size}, head);
      block.key_up.push_back(Loader::declare_transposed(keys));
      block.key_down.push_back(declare(keys));
      block.value_up.push_back(
          declare(loader.matrix(prefix + "v_b_proj.weight", {heads, value_size, latent}, head)));
    }
  }
}

void add_attention(Builder& builder, int64_t layer, LatentGeometry& geometry) {
  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "self_attn.");
  const Heads& heads = geometry.heads();
  const Heads& expanded = geometry.expanded().heads;
  const int64_t width = builder.width;
  const int64_t queries = heads.query_heads * (expanded.head_size + heads.rope_size);
  const int64_t rank = builder.config.integer("q_lora_rank", 0, kMaxModelSize, 0);
  const bool biased = builder.config.flag("attention_bias", false);

  LatentAttention& block = builder.add(std::make_unique<LatentAttention>(geometry));
  block.norm = builder.norm(Builder::name(layer, "input_layernorm"), width);
  block.query_and_latent =
      loader.declare({rank > 0 ? loader.linear(prefix + "q_a_proj", rank, width, biased)
                               : loader.linear(prefix + "q_proj", queries, width),
                      loader.linear(prefix + "kv_a_proj_with_mqa",
                                    heads.head_size + heads.rope_size, width, biased)});
  if (rank > 0) {
    block.query_norm = builder.norm(prefix + "q_a_layernorm", rank, kInnerEpsilon);
    block.query_up = loader.declare({loader.linear(prefix + "q_b_proj", queries, rank)});
  }
  block.latent_norm = builder.norm(prefix + "kv_a_layernorm", heads.head_size, kInnerEpsilon);
  load_heads(loader, prefix, block);
  block.output = loader.declare(
      {loader.linear(prefix + "o_proj", width, heads.query_heads * expanded.value_size, biased)});
}

void add_experts(Builder& builder, int64_t layer, int64_t experts, Gate gate) {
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
  Mixture& block = builder.add_mixture(layer, "mlp.gate", experts);
  Routing& routing = block.experts.routing;
  routing.sigmoid = scoring == "sigmoid";
  routing.normalized = config.flag("norm_topk_prob", false);
  routing.scale = static_cast<float>(config.positive("routed_scaling_factor", 1));
  if (method == "noaux_tc") {
    routing.bias =
        builder.loader.array(Builder::name(layer, "mlp.gate.e_score_correction_bias"), experts);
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
  builder.load_experts(layer, inner, gate, block);
  if (const int64_t shared = config.integer("n_shared_experts", 0, kMaxModelSize / inner, 0)) {
    block.shared = builder.mlp(layer, "mlp.shared_experts", shared * inner, gate);
  }
}

}  // namespace

Network build_deepseek(const Config& given, Loader& loader) {
  constexpr std::string_view kSecond = R"({
      "rope_interleave": true, "q_lora_rank": 1536, "scoring_func": "softmax",
      "topk_method": "greedy"})";
  constexpr std::string_view kThird = R"({
      "rope_interleave": true, "q_lora_rank": 1536, "scoring_func": "sigmoid",
      "topk_method": "noaux_tc", "norm_topk_prob": true, "routed_scaling_factor": 2.5})";
  Builder builder(given, loader, given.text("model_type") == "deepseek_v2" ? kSecond : kThird);
  const Config& config = builder.config;
  LatentGeometry& geometry = add_geometry(builder);
  const Gate gate = builder.activation("hidden_act");
  const int64_t experts = config.integer("n_routed_experts", 0, kMaxModelSize, 0);
  const int64_t dense_layers = config.integer("first_k_dense_replace", 0, kMaxModelSize, 0);
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    add_attention(builder, layer, geometry);
    if (experts > 0 && layer >= dense_layers && layer % builder.size("moe_layer_freq", 1) == 0) {
      add_experts(builder, layer, experts, gate);
    } else {
      builder.add_mlp(layer, gate);
    }
  }
  return builder.finish();
}

}  // namespace foveal
