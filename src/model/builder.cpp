#include "model/builder.hpp"

#include <algorithm>

namespace foveal::engine {

using enum Loader::Precision;

bool attends_both_ways(const Config& config) {
  const std::string key = "use_bidirectional_attention";
  return config.is_text(key) ? config.text(key) == "all" : config.flag(key, false);
}

NormSpec layer_norm(Loader& loader, const std::string& name, int64_t size, double epsilon) {
  return {loader.floats(name + ".weight", {size}), static_cast<float>(epsilon),
          loader.has(name + ".bias") ? loader.floats(name + ".bias", {size})
                                     : std::vector<float>(size)};
}

Builder::Builder(const Config& given, Loader& loader, std::string_view defaults, float norm_shift,
                 Norms norms)
    : given(given),
      model_type(given.text_model_type()),
      config(given.of_text_model().with_defaults(defaults)),
      loader(loader),
      width(size("hidden_size")),
      layers(size("num_hidden_layers")),
      norm_shift_(norm_shift),
      norms_(norms) {
  if (loader.wants_vision_tower) return;
  model.context = read_context(config);
  if (loader.wants_hidden_states) {
    loader.rename({{"^embed_tokens.", "model.embed_tokens."},
                   {"^layers.", "model.layers."},
                   {"^norm.", "model.norm."},
                   {"^score.", "cls.output."}});
    for (const char* readout : {"lm_head.", "cls.", "dense_"}) loader.skip(readout);
    model.embedding = loader.linear("model.embed_tokens", size("vocab_size"), width, false, kHigh);
  } else if (bidirectional_) {
    config.refuse(
        "this is an embedding model with bidirectional attention, which generates no text;"
        " use `foveal embed`, Embedder or Reranker");
  } else {
    read_embedding_and_head();
  }
  if (has_norms_) model.final_norm = norm("model.norm", width);
}

void Builder::read_embedding_and_head() {
  // As in transformers, either of two tied matrices stands for both, unless both are there and
  // differ.
  bool tied = given.flag("tie_word_embeddings", config.flag("tie_word_embeddings", false));
  if (tied && !loader.has("model.embed_tokens.weight")) {
    loader.rename({{"lm_head.", "model.embed_tokens."}});
  }
  if (tied && loader.has("lm_head.weight")) {
    tied = loader.are_same("model.embed_tokens.weight", "lm_head.weight") &&
           !loader.has("model.embed_tokens.lora_b") && !loader.has("lm_head.lora_b");
    if (tied) loader.skip("lm_head.");
  }
  const int64_t tokens = size("vocab_size");
  model.embedding =
      loader.linear("model.embed_tokens", tokens, width, false, tied ? kLogits : kUsual);
  if (!tied) model.head = loader.linear("lm_head", tokens, width, false, kLogits);
}

std::optional<Config> Builder::layer_config(int64_t layer) const {
  if (!config.has("per_layer_config")) return std::nullopt;
  const Config all = config.object("per_layer_config");
  for (const std::string& number : all.keys()) {  // which may have leading zeros
    if (std::strtoll(number.c_str(), nullptr, 10) == layer) return all.object(number);
  }
  return std::nullopt;
}

Gate Builder::activation(const std::string& key) const {
  const std::string function = config.text(key, "silu");
  if (function == "silu") return {Gate::kSilu};
  if (function == "gelu_pytorch_tanh" || function == "gelu_new") return {Gate::kGelu};
  // Only encoders are sure to mean it: Gemma's first configs say so for the other.
  if (function == "gelu" && norms_ != Norms::kRms) return {Gate::kExactGelu};
  config.refuse(key, " is '", function, "', but only silu and gelu_pytorch_tanh are supported");
}

bool Builder::is_of_type(int64_t layer, std::string_view type, bool usual) const {
  if (layer_types_.empty()) return usual;
  if (std::ssize(layer_types_) < layers) {
    config.refuse("layer_types has ", layer_types_.size(), " entries for ", layers, " layers");
  }
  const std::string& given = layer_types_[layer];
  if (given == "full_attention" || given == "attention" || given == "indexed_attention")
    return false;
  if (given == type || (given == "mamba" && type == "linear_attention")) return true;
  config.refuse("the layer type '", given, "' is not supported");
}

NormSpec Builder::norm(const std::string& name, int64_t size, std::optional<double> epsilon) {
  if (norms_ != Norms::kRms) return layer_norm(loader, name, size, this->epsilon());
  std::vector<float> gain = loader.floats(name + ".weight", {size});
  for (float& value : gain) value += norm_shift_;
  return {gain, static_cast<float>(epsilon.value_or(this->epsilon()))};
}

float Builder::epsilon() const {
  if (norms_ == Norms::kRms) return static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  return static_cast<float>(config.positive(
      norms_ == Norms::kBefore && config.has("norm_eps") ? "norm_eps" : "layer_norm_eps"));
}

NormSpec Builder::norm(int64_t layer, std::string_view module) {
  return has_norms_ ? norm(name(layer, module), width) : NormSpec{.epsilon = epsilon()};
}

/// This spends bits as Q4_K_M files do: above all on the first and last layers.
Loader::Precision Builder::precision(int64_t layer) const {
  const int64_t eighth = layers / 8;
  return layer < eighth || layer >= 7 * layers / 8 || (layer - eighth) % 3 == 2 ? kHigh : kUsual;
}

AttentionSpec Builder::attention() const {
  const int64_t heads = size("num_attention_heads");
  AttentionSpec spec =
      attention(size("num_key_value_heads", heads),
                config.integer("head_dim", 1, kMaxHeadSize, width / heads), rope_settings(config));
  divide_frequencies(spec.rope);
  return spec;
}

AttentionSpec Builder::attention(int64_t kv_heads, int64_t head_size,
                                 const std::optional<Config>& rope) const {
  const int64_t heads = size("num_attention_heads");
  if (head_size > kMaxHeadSize) config.refuse("a head has over ", kMaxHeadSize, " features");
  if (heads % kv_heads != 0) {
    config.refuse("num_attention_heads is ", heads,
                  ", but must be a multiple of num_key_value_heads, ", kv_heads);
  }
  if (heads * head_size > kMaxModelSize) config.refuse("the heads have over 2^20 features");
  return {.heads = {heads, kv_heads, head_size, head_size},
          .rope = read_rope(config, rope, config.positive("rope_theta", 10000), head_size),
          .scale = 1 / std::sqrt(static_cast<double>(head_size)),
          .bidirectional = bidirectional_};
}

AttentionSpec Builder::windowed(AttentionSpec spec, int64_t layer, bool slides) const {
  if (is_of_type(layer, "sliding_attention", slides)) {
    spec.window = config.integer("sliding_window", 1, kMaxPosition, kMaxPosition);
    if (bidirectional_) spec.window = spec.window / 2 + 1;  // the config counts both sides
  }
  return spec;
}

void Builder::divide_frequencies(Rope& rope) const {
  const auto divided = [&](const std::string& name) {
    std::vector<double> frequencies = rope.frequencies;
    const std::vector<float> divisors = loader.floats(name, {std::ssize(frequencies)}, false);
    for (size_t pair = 0; pair < divisors.size(); ++pair) frequencies[pair] /= divisors[pair];
    return frequencies;
  };
  if (loader.has("rope_freqs.weight")) {
    rope.frequencies = divided("rope_freqs.weight");
  } else if (loader.has("rope_factors_long.weight")) {
    const Config settings = config.object("rope_scaling");
    rope.original_context = settings.integer("original_max_position_embeddings", 1, INT32_MAX);
    rope.magnitude = settings.number("longrope_magnitude", 1);
    rope.long_frequencies = divided("rope_factors_long.weight");
    rope.frequencies = divided("rope_factors_short.weight");
  }
}

void Builder::add_draft_head(const std::function<void(int64_t)>& add_blocks) {
  if (!loader.wants_draft_head || !loader.has(name(layers, "eh_proj.weight"))) return;
  model.parameters = loader.parameters();
  DraftHead head{.embedding_norm = norm(layers, "enorm"),
                 .hidden_norm = norm(layers, "hnorm"),
                 .input = loader.linear(name(layers, "eh_proj"), width, 2 * width),
                 .final_norm = loader.has(name(layers, "shared_head.norm.weight"))
                                   ? norm(layers, "shared_head.norm")
                                   : model.final_norm,
                 .has_cache = true};
  first_key = 1;  // the first token has no hidden state before it
  std::swap(head.blocks, model.blocks);
  add_blocks(layers);
  std::swap(head.blocks, model.blocks);
  model.draft_head = std::move(head);
}

std::string Builder::unused_tensors() const {
  // The heads that predict further tokens are layers after the last.
  for (int64_t extra = config.integer("num_nextn_predict_layers", 0, 64, 0); extra-- > 0;) {
    loader.skip(name(layers + extra, ""));
  }
  loader.skip("mtp.");
  if (loader.has(name(layers, "eh_proj.weight"))) loader.skip(name(layers, ""));
  constexpr std::string_view kKnown[] = {"audio",
                                         // These follow from the config.
                                         "rotary_emb.inv_freq", ".weight_shape",
                                         // Activations and the cache are rounded in our own way.
                                         ".input_scale", ".input_global_scale", ".input_zero_point",
                                         ".k_scale", ".v_scale"};
  auto unused = loader.unused();
  std::erase_if(unused, [&](const auto& item) {
    return is_of_vision(item.first) ||  // which is read at the first image
           std::ranges::any_of(kKnown,
                               [&](auto part) { return item.first.find(part) != part.npos; });
  });
  for (const auto& [name, tensor] : unused) {
    if (tensor->of_adapter) tensor->refuse("fits no matrix of the model that foveal can adapt");
  }
  if (unused.empty()) return {};
  constexpr size_t kListed = 5;
  std::string warning = unused[0].second->source;
  for (size_t index = 1; index < std::min(unused.size(), kListed); ++index) {
    const std::string& source = unused[index].second->source;
    warning.append(",").append(source, source.rfind(": ") + 1);
  }
  if (unused.size() > kListed)
    warning += " and " + std::to_string(unused.size() - kListed) + " more";
  return warning + ": the model has no use for these tensors, so its config may be wrong";
}

ModelSpec Builder::finish() {
  if (!model.draft_head) model.parameters = loader.parameters();
  model.weight_format = loader.commonest_format();
  model.warning = unused_tensors();
  return std::move(model);
}

}  // namespace foveal::engine
