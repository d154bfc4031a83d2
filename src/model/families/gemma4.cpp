// Gemma 4. Full layers have larger heads than window layers, and may take their values from their
// keys. The last layers may attend to the caches of earlier ones. Small models have an embedding
// for each layer, and the sparse one has experts beside its MLP.
#include "model/blocks/layer_inputs.hpp"
#include "model/builder.hpp"

namespace foveal {
namespace {

using enum Loader::Precision;

class Gemma4 {
 public:
  Gemma4(const Config& given, Loader& loader)
      : builder_(given, loader, R"({
          "vocab_size": 262144, "head_dim": 256, "global_head_dim": 512, "sliding_window": 512,
          "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
          "tie_word_embeddings": true, "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                               "rope_theta": 1e6}}})"),
        input_size_(config_.integer("hidden_size_per_layer_input", 0, 4096,
                                    loader.has("model.embed_tokens_per_layer.weight") ? 256 : 0)) {}

  Network build() {
    const LayerInputs* inputs = input_size_ > 0 ? &add_layer_inputs() : nullptr;
    for (int64_t layer = 0; layer < builder_.layers; ++layer) {
      const std::vector<float> scalar =
          loader_.parameters(Builder::name(layer, "layer_scalar"), {1});
      const float scale = scalar.empty() ? 1 : scalar[0];
      add_attention(layer);
      add_feed_forward(layer, inputs ? 1 : scale);
      if (inputs) add_input(layer, *inputs).scale = scale;
    }
    builder_.network.embedding_scale = std::sqrt(static_cast<float>(width_));
    if (config_.has("final_logit_softcapping")) {
      builder_.network.logit_cap = config_.positive("final_logit_softcapping");
    }
    return builder_.finish();
  }

 private:
  Norm norm(int64_t layer, std::string_view module) {
    return builder_.norm(Builder::name(layer, module), width_);
  }
  bool reuses_cache(int64_t layer) const {
    return layer >=
           builder_.layers - config_.integer("num_kv_shared_layers", 0, builder_.layers, 0);
  }
  bool is_full(int64_t layer) const {
    return layer + 1 == builder_.layers ||
           !builder_.is_of_type(layer, "sliding_attention", (layer + 1) % 6 != 0);
  }

  /// Newer configs list what differs for each layer, and older ones what differs for full ones.
  int64_t size_in(int64_t layer, const std::string& key, int64_t usual, int64_t when_full) const {
    if (!config_.has("per_layer_config")) return is_full(layer) ? when_full : usual;
    const Config all = config_.object("per_layer_config");
    for (const std::string& number : all.keys()) {
      if (std::strtoll(number.c_str(), nullptr, 10) == layer) {
        return all.object(number).integer(key, 1, kMaxModelSize, usual);
      }
    }
    return usual;
  }

  void add_attention(int64_t layer) {
    const bool full = is_full(layer);
    const bool keys_as_values = config_.flag("attention_k_eq_v", false);
    const int64_t usual = builder_.size("num_key_value_heads");
    const int64_t kv_heads =
        size_in(layer, "num_key_value_heads", usual,
                keys_as_values ? builder_.size("num_global_key_value_heads", usual) : usual);
    const int64_t size =
        size_in(layer, "head_dim", builder_.size("head_dim"), builder_.size("global_head_dim"));
    Geometry::Settings settings = builder_.attention_settings(
        kv_heads, size,
        config_.object("rope_parameters").object(full ? "full_attention" : "sliding_attention"));
    if (full) builder_.divide_frequencies(settings.rotary);
    settings.scale = 1;
    Geometry& geometry = builder_.geometry(
        settings, full ? kMaxPosition : config_.integer("sliding_window", 1, kMaxPosition));

    const SelfAttention*& owner = latest_owners_[full ? 1 : 0];
    if (reuses_cache(layer) && (owner == nullptr || &owner->geometry != &geometry)) {
      config_.refuse("layer ", layer, " shares its keys, but no earlier layer of its kind has any");
    }
    const bool biased = config_.flag("attention_bias", false);
    SelfAttention& block = builder_.add_attention(layer, geometry, {biased, biased},
                                                  {.head_norms = true,
                                                   .keys_as_values = full && keys_as_values,
                                                   .owner = reuses_cache(layer) ? owner : nullptr});
    block.value_norm = {loader_.array({size}, [](int64_t) { return 1.0F; }), block.norm.epsilon};
    block.output_norm = norm(layer, "post_attention_layernorm");
    if (!reuses_cache(layer)) owner = &block;
  }

  void add_feed_forward(int64_t layer, float scale) {
    const bool doubled = config_.flag("use_double_wide_mlp", false) && reuses_cache(layer);
    auto mlp =
        builder_.mlp(layer, "mlp", builder_.size("intermediate_size") * (doubled ? 2 : 1), gate_);
    mlp->norm = norm(layer, "pre_feedforward_layernorm");
    if (!config_.flag("enable_moe_block", false)) {
      mlp->output_norm = norm(layer, "post_feedforward_layernorm");
      builder_.add(std::move(mlp)).scale = scale;
      return;
    }
    auto& block = builder_.add(std::make_unique<NormedMixture>());
    block.shared = std::move(mlp);
    block.shared->output_norm = norm(layer, "post_feedforward_layernorm_1");
    block.norm = norm(layer, "pre_feedforward_layernorm_2");
    block.experts_norm = norm(layer, "post_feedforward_layernorm_2");
    block.output_norm = norm(layer, "post_feedforward_layernorm");
    block.scale = scale;

    const int64_t experts = builder_.size("num_experts");
    const std::string router = Builder::name(layer, "router.");
    const std::vector<float> gains = loader_.parameters(router + "scale", {width_});
    const float shrink = 1 / std::sqrt(static_cast<float>(width_));
    block.router_norm = {
        loader_.array({width_}, [&](int64_t index) { return gains[index] * shrink; }),
        block.norm.epsilon};
    block.router =
        loader_.declare({loader_.linear(router + "proj", experts, width_, false, kExact)});
    block.experts.routing = {.chosen = config_.integer("top_k_experts", 1, experts),
                             .normalized = true,
                             .expert_scales = loader_.array(router + "per_expert_scale", experts)};
    builder_.load_experts(layer, builder_.size("moe_intermediate_size"), gate_, block, "experts.");
  }

  LayerInputs& add_layer_inputs() {
    const int64_t all = builder_.layers * input_size_;
    const int64_t tokens = builder_.size("vocab_size");
    LayerInputs& block = builder_.add(std::make_unique<LayerInputs>());
    block.table = loader_.declare({loader_.linear("model.embed_tokens_per_layer", tokens, all)});
    block.projection =
        loader_.declare({loader_.linear("model.per_layer_model_projection", all, width_)});
    block.norm = builder_.norm("model.per_layer_projection_norm", input_size_);
    block.norm.epsilon *= static_cast<float>(width_);  // in place of shrinking the projection
    return block;
  }

  GatedLayerInput& add_input(int64_t layer, const LayerInputs& inputs) {
    GatedLayerInput& block = builder_.add(std::make_unique<GatedLayerInput>(inputs, layer));
    block.gate = loader_.declare(
        {loader_.linear(Builder::name(layer, "per_layer_input_gate"), input_size_, width_)});
    block.output = loader_.declare(
        {loader_.linear(Builder::name(layer, "per_layer_projection"), width_, input_size_)});
    block.activation = gate_.kind == Gate::kGelu ? Blend::kGelu : Blend::kSilu;
    block.output_norm = norm(layer, "post_per_layer_input_norm");
    return block;
  }

  Builder builder_;
  const Config& config_ = builder_.config;
  Loader& loader_ = builder_.loader;
  const int64_t width_ = builder_.width;
  const Gate gate_ = builder_.activation("hidden_activation");
  const int64_t input_size_;
  std::array<const SelfAttention*, 2> latest_owners_{};  // of a cache: with a window, and without
};

}  // namespace

Network build_gemma4(const Config& config, Loader& loader) {
  return Gemma4(config, loader).build();
}

}  // namespace foveal
