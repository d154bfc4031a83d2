// Gemma 4. Full layers have larger heads than window layers, and may take their values from their
// keys. The last layers may share the KV caches of earlier ones. Small models have an embedding for
// each layer, and the sparse one has a MoE beside its MLP.
#include "model/families/gemma4.hpp"

#include "model/blocks/layer_inputs.hpp"
#include "model/blocks/moe.hpp"

namespace foveal::engine::gemma4 {
namespace {

/// `owner` is the latest layer of its kind that has a KV cache.
void add_attention(Builder& builder, int64_t layer, bool full, bool shares,
                   const SelfAttention*& owner) {
  // Newer configs list what differs for each layer, and older ones what differs for full ones.
  const Config& config = builder.config;
  const bool keys_as_values = full && config.flag("attention_k_eq_v", false);
  int64_t kv_heads = builder.size("num_key_value_heads");
  int64_t size = builder.size("head_dim");
  if (const std::optional<Config> own = builder.layer_config(layer)) {
    kv_heads = own->integer("num_key_value_heads", 1, kMaxModelSize, kv_heads);
    size = own->integer("head_dim", 1, kMaxModelSize, size);
  } else if (full && !config.has("per_layer_config")) {
    if (keys_as_values) kv_heads = builder.size("num_global_key_value_heads", kv_heads);
    size = builder.size("global_head_dim");
  }
  const char* kind = full ? "full_attention" : "sliding_attention";
  AttentionSpec spec =
      builder.attention(kv_heads, size, config.object("rope_parameters").object(kind));
  if (full) builder.divide_frequencies(spec.rope);
  if (!full) spec.window = config.integer("sliding_window", 1, kMaxPosition);
  spec.scale = 1;
  spec.sees_spans = !full && builder.model.images.are_spans;
  spec.sees_itself = !is_assistant(builder.given);
  if (shares && (owner == nullptr || !spec.can_read(owner->spec))) {
    config.refuse("layer ", layer, " shares its keys, but no earlier layer of its kind has any");
  }
  const bool biased = config.flag("attention_bias", false);
  SelfAttention& block = builder.add(
      SelfAttention(builder, layer, spec,
                    {biased, biased, true, false, keys_as_values, shares ? owner : nullptr}));
  block.value_norm = {std::vector<float>(size, 1), block.norm.epsilon};
  block.output_norm = builder.norm(layer, "post_attention_layernorm");
  if (!shares) owner = &block;
}

Block& add_feed_forward(Builder& builder, int64_t layer, Gate gate, int64_t widening) {
  GatedMlp mlp(builder, layer, "mlp", widening * builder.size("intermediate_size"), gate);
  mlp.norm = builder.norm(layer, "pre_feedforward_layernorm");
  if (!builder.config.flag("enable_moe_block", false)) return builder.add(std::move(mlp));
  mlp.output_norm = builder.norm(layer, "post_feedforward_layernorm_1");
  Loader& loader = builder.loader;
  const int64_t experts = builder.experts();
  const std::string router = Builder::name(layer, "router.");
  MoeBlock moe;
  moe.norm = builder.norm(layer, "pre_feedforward_layernorm_2");
  moe.output_norm = builder.norm(layer, "post_feedforward_layernorm_2");
  moe.router_norm = {loader.floats(router + "scale", {builder.width}), moe.norm.epsilon};
  for (float& gain : moe.router_norm.gain) gain *= 1 / builder.model.embedding_scale;
  moe.router =
      loader.linear(router + "proj", experts, builder.width, false, Loader::Precision::kExact);
  moe.routing = {.chosen = builder.config.integer("top_k_experts", 1, experts), .normalized = true};
  moe.expert_scales = loader.floats(router + "per_expert_scale", {experts});
  moe.load_experts(builder, layer, builder.size("moe_intermediate_size"), gate, "experts.");
  return builder.add(MoeBesideMlp(std::move(moe), std::move(mlp)));
}

ModelSpec build(const Config& given, Loader& loader) {
  const bool unified = given.text_model_type().starts_with("gemma4_unified");
  const char* own = unified ? R"("use_bidirectional_attention": "vision",)" : "";
  Builder builder(given, loader, std::string(kDefaults).insert(1, own));
  const Config& config = builder.config;
  builder.model.embedding_scale = std::sqrt(static_cast<float>(builder.width));
  builder.model.logit_cap = builder.cap("final_logit_softcapping");
  builder.model.images = {
      .are_spans = config.is_text("use_bidirectional_attention"),
      .token_id = config.integer("pad_token_id", 0, builder.model.vocabulary() - 1, 0)};
  const int64_t usual = loader.has("model.embed_tokens_per_layer.weight") ? 256 : 0;
  const int64_t input_size = config.integer("hidden_size_per_layer_input", 0, 4096, usual);
  if (input_size > 0) builder.add(LayerInputs(builder, input_size));
  const int64_t owning =
      builder.layers - config.integer("num_kv_shared_layers", 0, builder.layers, 0);
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    add_layer(builder, layer, layer >= owning, input_size, builder.model.cache_owners);
  }
  return builder.finish();
}

void translate(GgufTranslator& gguf) {
  gguf.set("head_dim", gguf.size("attention.key_length_swa"));
  for (int64_t layer = 0; const std::string& type : gguf.config().texts("layer_types")) {
    const std::string own = "per_layer_config/" + std::to_string(layer);
    if (type == "full_attention") gguf.set(own + "/head_dim", gguf.size("attention.key_length"));
    gguf.set(own + "/num_key_value_heads", gguf.size_in(layer, "attention.head_count_kv"));
    if (gguf.has_tensor(layer, "attn_k.weight") && !gguf.has_tensor(layer, "attn_v.weight")) {
      gguf.set("attention_k_eq_v", true);
    }
    ++layer;
  }
  const int64_t inner = gguf.size_in(0, "feed_forward_length");
  gguf.set("intermediate_size", inner);
  gguf.set("use_double_wide_mlp", gguf.size_in(SIZE_MAX, "feed_forward_length") > inner);
  // The files omit this. Only the small models, with their inputs for each layer, are causal.
  if (gguf.size("embedding_length_per_layer_input", 0) == 0 &&
      !gguf.config().flag("use_bidirectional_attention", false)) {
    gguf.set("use_bidirectional_attention", "vision");
  }
  gguf.set("enable_moe_block", gguf.size("expert_count", 0) > 0);
  gguf.set("rope_parameters/full_attention/rope_theta", gguf.number("rope.freq_base", 1e6));
  gguf.set("rope_parameters/sliding_attention/rope_theta", gguf.number("rope.freq_base_swa", 1e4));
  gguf.copy({{"attention.shared_kv_layers", "num_kv_shared_layers"},
             {"embedding_length_per_layer_input", "hidden_size_per_layer_input"},
             {"expert_used_count", "top_k_experts"}});
  gguf.rename({{"per_layer_token_embd", "model.embed_tokens_per_layer"},
               {"per_layer_model_proj", "model.per_layer_model_projection"},
               {"per_layer_proj_norm", "model.per_layer_projection_norm"},
               {"inp_gate", "per_layer_input_gate"},
               {"proj", "per_layer_projection"},
               {"post_norm", "post_per_layer_input_norm"},
               {"layer_output_scale.weight", "layer_scalar"},
               {"ffn_norm", "pre_feedforward_layernorm"},
               {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
               {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
               {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
               {"ffn_gate_inp", "router.proj"},
               {"ffn_gate_inp.scale", "router.scale"},
               {"ffn_down_exps.scale", "router.per_expert_scale"},
               {"ffn_gate_up_exps.weight", "experts.gate_up_proj"},
               {"ffn_gate_exps", "experts.gate_proj"},
               {"ffn_up_exps", "experts.up_proj"},
               {"ffn_down_exps", "experts.down_proj"}});
}

const RegisteredFamily kFamily(
    {{"gemma4", "gemma4_unified"}, build, {{"gemma4", "gemma4_text"}}, translate});

}  // namespace

const std::string_view kDefaults = R"({
    "vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
    "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
    "tie_word_embeddings": true, "rope_parameters": {"sliding_attention": {"rope_theta": 1e4},
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                         "rope_theta": 1e6}}})";

void add_layer(Builder& builder, int64_t layer, bool shares, int64_t input_size,
               std::array<const SelfAttention*, 2>& owners) {
  const Gate gate = builder.activation("hidden_activation");
  const bool full = layer + 1 == builder.layers ||
                    !builder.is_of_type(layer, "sliding_attention", layer % 6 != 5);
  add_attention(builder, layer, full, shares, owners[full ? 1 : 0]);
  const bool doubled = shares && builder.config.flag("use_double_wide_mlp", false);
  Block* last = &add_feed_forward(builder, layer, gate, doubled ? 2 : 1);
  last->output_norm = builder.norm(layer, "post_feedforward_layernorm");
  if (input_size > 0) last = &builder.add(GatedLayerInput(builder, layer, input_size, gate));
  last->scale = builder.loader.floats(Builder::name(layer, "layer_scalar"), {1})[0];
}

}  // namespace foveal::engine::gemma4
