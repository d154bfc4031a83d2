// What families and blocks share as they build a ModelSpec: transformers' names for settings.
#pragma once

#include <cmath>

#include "model/family.hpp"

namespace foveal::engine {

/// Bounds every size in a config, so that no product of three can overflow.
inline constexpr int64_t kMaxModelSize = int64_t{1} << 20;

/// Of a decoder's config. Gemma 4 gives a word, and "vision" leaves text as it is.
bool attends_both_ways(const Config& config);
/// With zeros for a bias that the file lacks.
NormSpec layer_norm(Loader& loader, const std::string& name, int64_t size, double epsilon);

class Builder {
 public:
  /// Decoders have RMSNorms. Encoders have LayerNorms, before or after each block.
  enum class Norms { kRms, kBefore, kAfter };

  /// `defaults` is a JSON object, for what the config leaves out. `norm_shift` is added to gains.
  /// Of a model that also sees or hears, it builds the text model.
  Builder(const Config& given, Loader& loader, std::string_view defaults = "{}",
          float norm_shift = 0, Norms norms = Norms::kRms);
  Builder(const Config& given, Loader& loader, std::string_view defaults, Norms norms)
      : Builder(given, loader, defaults, 0, norms) {}

  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const {
    return config.integer(key, 1, kMaxModelSize, fallback);
  }
  int64_t experts() const {
    return size(config.has("num_local_experts") ? "num_local_experts" : "num_experts");
  }
  /// What per_layer_config has for a layer.
  std::optional<Config> layer_config(int64_t layer) const;
  /// 0 if there is none.
  double cap(const std::string& key) const { return config.has(key) ? config.positive(key) : 0; }
  Gate activation(const std::string& key) const;
  /// As layer_types says or, without that, `usual`. The only other type is full_attention.
  bool is_of_type(int64_t layer, std::string_view type, bool usual) const;

  static std::string name(int64_t layer, std::string_view module) {
    return ("model.layers." + std::to_string(layer) + ".").append(module);
  }
  /// With the epsilon of the layer's norms, unless one is given.
  NormSpec norm(const std::string& name, int64_t size, std::optional<double> epsilon = {});
  /// That of a block's input.
  NormSpec norm(int64_t layer, std::string_view module);
  /// One that only normalizes.
  NormSpec unit_norm(int64_t size) const { return {std::vector<float>(size, 1), epsilon()}; }
  float epsilon() const;
  /// For a layer's values and down projections, which lose most by quantizing.
  Loader::Precision precision(int64_t layer) const;

  AttentionSpec attention() const;
  AttentionSpec attention(int64_t kv_heads, int64_t head_size,
                          const std::optional<Config>& rope) const;
  /// With sliding_window, if layer_types says so or, without that, if `slides`.
  AttentionSpec windowed(AttentionSpec spec, int64_t layer, bool slides) const;
  /// By the tensors in which GGUF keeps the llama3, proportional and LongRoPE schemes.
  void divide_frequencies(Rope& rope) const;

  template <class Kind>
  Kind& add(Kind block) {
    auto owned = std::make_unique<Kind>(std::move(block));
    Kind& added = *owned;
    model.blocks.push_back(std::move(owned));
    return added;
  }
  /// Takes the latest block back, for another to wrap.
  std::unique_ptr<const Block> take_last() {
    std::unique_ptr<const Block> last = std::move(model.blocks.back());
    model.blocks.pop_back();
    return last;
  }
  /// If one is wanted and there, as the layer after the last. add_blocks(layer) adds its blocks.
  void add_draft_head(const std::function<void(int64_t)>& add_blocks);
  ModelSpec finish();

  const Config given;
  const std::string model_type;  // of the text model
  const Config config;
  Loader& loader;
  const int64_t width;
  const int64_t layers;
  ModelSpec model;
  int64_t first_key = 0;  // that the attention which is being added sees

 private:
  void read_embedding_and_head();
  /// A warning of those that are not known to be needless, if there are any.
  std::string unused_tensors() const;

  const float norm_shift_;
  const Norms norms_;
  const bool bidirectional_ = norms_ != Norms::kRms || attends_both_ways(config);
  // On blocks' inputs. Gated residuals take their place.
  const bool has_norms_ = norms_ != Norms::kAfter && !config.has("hc_lowrank");
  const std::vector<std::string> layer_types_ =
      config.texts(config.has("layer_types") ? "layer_types" : "layers_block_type");
};

}  // namespace foveal::engine
