#include "model/builder.hpp"

namespace foveal {

using enum Loader::Precision;

Builder::Builder(const Config& given, Loader& loader, std::string_view defaults, float norm_shift)
    : config(given.with_defaults(defaults)),
      loader(loader),
      width(size("hidden_size")),
      layers(size("num_hidden_layers")),
      norm_shift_(norm_shift) {
  if (config.flag("use_bidirectional_attention", false)) {
    config.refuse(
        "this is an embedding model with bidirectional attention, which generates no text");
  }
  network.context = config.integer("max_position_embeddings", 1, INT32_MAX, 2048);
  network.embedding =
      vocabulary_weights("model.embed_tokens", config.flag("tie_word_embeddings", false));
}

std::shared_ptr<Weights> Builder::vocabulary_weights(const std::string& name, bool head) {
  return loader.pack(
      {loader.linear(name, size("vocab_size"), width, false, head ? kHigh : kUsual)});
}

/// Values and down projections lose most by quantizing, above all in the first and last layers.
/// This spends bits as Q4_K_M files do.
Loader::Precision Builder::precision(int64_t layer) const {
  const int64_t eighth = layers / 8;
  return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2 ? kHigh : kUsual;
}

Norm Builder::norm(const std::string& name, int64_t size, std::optional<double> epsilon) {
  return {loader.array(name + ".weight", size, norm_shift_),
          static_cast<float>(epsilon.value_or(config.positive("rms_norm_eps", 1e-6)))};
}

Gate Builder::activation(const std::string& key) const {
  const std::string function = config.text(key, "silu");
  if (function == "silu") return {Gate::kSilu};
  if (function == "gelu_pytorch_tanh") return {Gate::kGelu};
  config.refuse(key, " is '", function, "', but only silu and gelu_pytorch_tanh are supported");
}

Geometry::Settings Builder::attention_settings() const {
  const int64_t heads = size("num_attention_heads");
  const int64_t kv_heads = size("num_key_value_heads", heads);
  const int64_t head_size = config.integer("head_dim", 1, kMaxHeadSize, width / heads);
  if (heads % kv_heads != 0) {
    config.refuse("num_attention_heads is ", heads,
                  ", but must be a multiple of num_key_value_heads, ", kv_heads);
  }
  if (heads * head_size > kMaxModelSize) config.refuse("the heads have over 2^20 features");
  RotaryScheme rotary =
      read_rotary(config, rotary_settings(config), config.positive("rope_theta", 10000), head_size);
  if (loader.has("rope_freqs.weight")) {  // how GGUF keeps the llama3 scheme
    const std::vector<float> divisors = loader.floats("rope_freqs.weight", head_size / 2);
    for (size_t pair = 0; pair < divisors.size(); ++pair)
      rotary.frequencies[pair] /= divisors[pair];
  }
  return {.shape = {{heads, kv_heads, head_size, head_size}},
          .rotary = rotary,
          .scale = 1 / std::sqrt(static_cast<double>(head_size))};
}

int64_t Builder::window(int64_t layer, bool slides) const {
  if (!layer_types_.empty()) {
    if (std::ssize(layer_types_) < layers) {
      config.refuse("layer_types has ", layer_types_.size(), " entries for ", layers, " layers");
    }
    slides = layer_types_[layer] == "sliding_attention";
    if (!slides && layer_types_[layer] != "full_attention") {
      config.refuse("the layer type '", layer_types_[layer], "' is not supported");
    }
  }
  return slides ? config.integer("sliding_window", 1, kMaxPosition, kMaxPosition) : kMaxPosition;
}

Geometry& Builder::geometry(Geometry::Settings settings, int64_t window) {
  Geometry*& known = geometries_[window];
  if (known == nullptr) {
    settings.window = window;
    known = network.geometries.emplace_back(std::make_unique<Geometry>(std::move(settings))).get();
  }
  return *known;
}

SelfAttention& Builder::add_attention(int64_t layer, Geometry& geometry, Biases biases) {
  const Heads& heads = geometry.heads();
  const int64_t queries = heads.query_heads * heads.head_size;
  const int64_t keys = heads.kv_heads * heads.head_size;
  SelfAttention& block = add(std::make_unique<SelfAttention>(geometry));
  block.norm = norm(name(layer, "input_layernorm"), width);
  block.query_key_value =
      loader.pack({loader.linear(name(layer, "self_attn.q_proj"), queries, width, biases.inputs),
                   loader.linear(name(layer, "self_attn.k_proj"), keys, width, biases.inputs),
                   loader.linear(name(layer, "self_attn.v_proj"), keys, width, biases.inputs,
                                 precision(layer))});
  block.output =
      loader.pack({loader.linear(name(layer, "self_attn.o_proj"), width, queries, biases.output)});
  return block;
}

std::unique_ptr<GatedMlp> Builder::mlp(int64_t layer, const std::string& module, int64_t inner,
                                       Gate gate) {
  const std::string prefix = name(layer, module);
  const bool biased = config.flag("mlp_bias", false);
  auto block = std::make_unique<GatedMlp>();
  block->gate_and_up = loader.pack({loader.linear(prefix + ".gate_proj", inner, width, biased),
                                    loader.linear(prefix + ".up_proj", inner, width, biased)},
                                   gate);
  block->down =
      loader.pack({loader.linear(prefix + ".down_proj", width, inner, biased, precision(layer))});
  return block;
}

GatedMlp& Builder::add_mlp(int64_t layer, Gate gate, std::string_view norm_name) {
  GatedMlp& block = add(mlp(layer, "mlp", size("intermediate_size"), gate));
  block.norm = norm(name(layer, norm_name), width);
  return block;
}

Mixture& Builder::add_mixture(int64_t layer, const std::string& router, int64_t experts,
                              bool biased) {
  Mixture& block = add(std::make_unique<Mixture>());
  block.norm = norm(name(layer, "post_attention_layernorm"), width);
  block.router = loader.pack({loader.linear(name(layer, router), experts, width, biased, kExact)});
  block.experts.routing.chosen = config.integer("num_experts_per_tok", 1, experts);
  return block;
}

void Builder::load_experts(int64_t layer, int64_t inner, Gate gate, Mixture& mixture) {
  const std::string prefix = name(layer, "mlp.experts.");
  const int64_t count = mixture.router->outputs;
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto load = [&](const std::string& module, int64_t outputs, int64_t inputs) {
      const std::string stack = prefix + module;
      if (loader.has(prefix + "gate_up_proj")) {
        return loader.projection(
            module == "down_proj"
                ? loader.matrix(stack, {count, outputs, inputs}, expert)
                : loader.matrix(prefix + "gate_up_proj", {count, 2 * outputs, inputs}, expert)
                      .part(module == "up_proj" ? outputs : 0, outputs));
      }
      if (!loader.has(stack + ".weight")) {
        const std::string own = prefix + std::to_string(expert) + ".";
        return loader.linear(own + module, outputs, inputs);
      }
      std::optional<Row> bias;
      if (loader.has(stack + ".bias")) bias = loader.row(stack + ".bias", {count, outputs}, expert);
      return loader.projection(loader.matrix(stack + ".weight", {count, outputs, inputs}, expert),
                               bias);
    };
    mixture.experts.gate_and_up.push_back(
        loader.pack_expert({load("gate_proj", inner, width), load("up_proj", inner, width)}, gate));
    mixture.experts.down.push_back(loader.pack_expert({load("down_proj", width, inner)}));
  }
}

Network Builder::finish() {
  network.final_norm = norm("model.norm", width);
  network.head = config.flag("tie_word_embeddings", false) ? network.embedding
                                                           : vocabulary_weights("lm_head", true);
  return std::move(network);
}

}  // namespace foveal
