#include "model/builder.hpp"

namespace foveal {

using enum Loader::Precision;

Builder::Builder(const Config& given, Loader& loader, std::string_view defaults, float norm_shift)
    : config(given.of_text_model().with_defaults(defaults)),
      loader(loader),
      width(size("hidden_size")),
      layers(size("num_hidden_layers")),
      norm_shift_(norm_shift),
      tied_(given.flag("tie_word_embeddings", config.flag("tie_word_embeddings", false))) {
  // Gemma 4 gives a word, and "vision" leaves text as it is.
  const std::string key = "use_bidirectional_attention";
  if (config.is_text(key) ? config.text(key) == "all" : config.flag(key, false)) {
    config.refuse(
        "this is an embedding model with bidirectional attention, which generates no text");
  }
  network.context = config.integer("max_position_embeddings", 1, INT32_MAX, 2048);
  network.embedding = vocabulary_weights("model.embed_tokens", tied_);
}

std::shared_ptr<Weights> Builder::vocabulary_weights(const std::string& name, bool head) {
  return loader.declare(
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
  Geometry::Settings settings = attention_settings(
      size("num_key_value_heads", heads),
      config.integer("head_dim", 1, kMaxHeadSize, width / heads), rotary_settings(config));
  divide_frequencies(settings.rotary);
  return settings;
}

Geometry::Settings Builder::attention_settings(int64_t kv_heads, int64_t head_size,
                                               const std::optional<Config>& rotary) const {
  const int64_t heads = size("num_attention_heads");
  if (head_size > kMaxHeadSize) config.refuse("a head has over ", kMaxHeadSize, " features");
  if (heads % kv_heads != 0) {
    config.refuse("num_attention_heads is ", heads,
                  ", but must be a multiple of num_key_value_heads, ", kv_heads);
  }
  if (heads * head_size > kMaxModelSize) config.refuse("the heads have over 2^20 features");
  return {.shape = {{heads, kv_heads, head_size, head_size}},
          .rotary = read_rotary(config, rotary, config.positive("rope_theta", 10000), head_size),
          .scale = 1 / std::sqrt(static_cast<double>(head_size))};
}

void Builder::divide_frequencies(RotaryScheme& rotary) const {
  if (!loader.has("rope_freqs.weight")) return;
  const std::vector<float> divisors =
      loader.floats("rope_freqs.weight", {std::ssize(rotary.frequencies)});
  for (size_t pair = 0; pair < divisors.size(); ++pair) rotary.frequencies[pair] /= divisors[pair];
}

bool Builder::is_of_type(int64_t layer, std::string_view type, bool usual) const {
  if (layer_types_.empty()) return usual;
  if (std::ssize(layer_types_) < layers) {
    config.refuse("layer_types has ", layer_types_.size(), " entries for ", layers, " layers");
  }
  if (layer_types_[layer] != type && layer_types_[layer] != "full_attention") {
    config.refuse("the layer type '", layer_types_[layer], "' is not supported");
  }
  return layer_types_[layer] == type;
}

int64_t Builder::window(int64_t layer, bool slides) const {
  return is_of_type(layer, "sliding_attention", slides)
             ? config.integer("sliding_window", 1, kMaxPosition, kMaxPosition)
             : kMaxPosition;
}

Geometry& Builder::geometry(Geometry::Settings settings, int64_t window) {
  const Heads& heads = settings.shape.heads;
  Geometry*& known = geometries_[{window, heads.kv_heads, heads.head_size}];
  settings.window = window;
  if (known == nullptr) known = &group(std::make_unique<Geometry>(std::move(settings)));
  return *known;
}

SelfAttention& Builder::add_attention(int64_t layer, Geometry& geometry, Biases biases,
                                      const SelfAttention::Kind& kind) {
  const Heads& heads = geometry.heads();
  const int64_t queries = heads.query_heads * heads.head_size;
  const int64_t keys = heads.kv_heads * heads.head_size;
  SelfAttention& block = add(std::make_unique<SelfAttention>(geometry, kind));
  block.norm = norm(name(layer, "input_layernorm"), width);
  std::vector<Projection> parts;
  const auto project = [&](std::string_view module, int64_t outputs, Loader::Precision bits) {
    parts.push_back(loader.linear(name(layer, module), outputs, width, biases.inputs, bits));
  };
  project("self_attn.q_proj", kind.gated ? 2 * queries : queries, kUsual);
  if (kind.head_norms) block.query_norm = norm(name(layer, "self_attn.q_norm"), heads.head_size);
  if (kind.owner == nullptr) {
    project("self_attn.k_proj", keys, kUsual);
    if (!kind.keys_as_values) project("self_attn.v_proj", keys, precision(layer));
    if (kind.head_norms) block.key_norm = norm(name(layer, "self_attn.k_norm"), heads.head_size);
  }
  block.query_key_value = loader.declare(parts);
  block.output = loader.declare(
      {loader.linear(name(layer, "self_attn.o_proj"), width, queries, biases.output)});
  return block;
}

std::unique_ptr<GatedMlp> Builder::mlp(int64_t layer, const std::string& module, int64_t inner,
                                       Gate gate) {
  const std::string prefix = name(layer, module);
  const bool biased = config.flag("mlp_bias", false);
  auto block = std::make_unique<GatedMlp>();
  block->gate_and_up = loader.declare({loader.linear(prefix + ".gate_proj", inner, width, biased),
                                       loader.linear(prefix + ".up_proj", inner, width, biased)},
                                      gate);
  block->down = loader.declare(
      {loader.linear(prefix + ".down_proj", width, inner, biased, precision(layer))});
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
  block.router =
      loader.declare({loader.linear(name(layer, router), experts, width, biased, kExact)});
  block.experts.routing.chosen = config.integer("num_experts_per_tok", 1, experts);
  return block;
}

void Builder::load_experts(int64_t layer, int64_t inner, Gate gate, Mixture& mixture,
                           std::string_view module) {
  const std::string prefix = name(layer, module);
  const int64_t count = mixture.router->outputs;
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto load = [&](const std::string& part, int64_t outputs, int64_t inputs) {
      const std::string stack = prefix + part;
      if (loader.has(prefix + "gate_up_proj")) {
        return loader.projection(
            part == "down_proj"
                ? loader.matrix(loader.has(stack) ? stack : stack + ".weight",
                                {count, outputs, inputs}, expert)
                : loader.matrix(prefix + "gate_up_proj", {count, 2 * outputs, inputs}, expert)
                      .part(part == "up_proj" ? outputs : 0, outputs));
      }
      if (!loader.has(stack + ".weight")) {
        const std::string own = prefix + std::to_string(expert) + ".";
        return loader.linear(own + part, outputs, inputs);
      }
      std::optional<Row> bias;
      if (loader.has(stack + ".bias")) bias = loader.row(stack + ".bias", {count, outputs}, expert);
      return loader.projection(loader.matrix(stack + ".weight", {count, outputs, inputs}, expert),
                               bias);
    };
    mixture.experts.gate_and_up.push_back(loader.declare_expert(
        {load("gate_proj", inner, width), load("up_proj", inner, width)}, gate));
    mixture.experts.down.push_back(loader.declare_expert({load("down_proj", width, inner)}));
  }
}

Network Builder::finish() {
  network.final_norm = norm("model.norm", width);
  network.head = tied_ ? network.embedding : vocabulary_weights("lm_head", true);
  return std::move(network);
}

}  // namespace foveal
