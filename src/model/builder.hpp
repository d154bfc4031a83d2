// What the families share: transformers' names for settings and tensors.
#pragma once

#include "model/architecture.hpp"
#include "model/blocks/mixture.hpp"
#include "model/blocks/self_attention.hpp"

namespace foveal {

/// Bounds every size in a config, so that no product of three can overflow.
inline constexpr int64_t kMaxModelSize = int64_t{1} << 20;

class Builder {
 public:
  struct Biases {
    bool inputs = false;  // of queries, keys and values
    bool output = false;
  };

  /// `defaults` is a JSON object, for what the config leaves out. `norm_shift` is added to gains.
  /// Of a model that also sees or hears, it builds the text model.
  Builder(const Config& given, Loader& loader, std::string_view defaults = "{}",
          float norm_shift = 0);

  int64_t size(const std::string& key, std::optional<int64_t> fallback = {}) const {
    return config.integer(key, 1, kMaxModelSize, fallback);
  }
  static std::string name(int64_t layer, std::string_view module) {
    return ("model.layers." + std::to_string(layer) + ".").append(module);
  }
  /// Of the layer's norms unless `epsilon` is given.
  Norm norm(const std::string& name, int64_t size, std::optional<double> epsilon = {});
  Gate activation(const std::string& key) const;

  Geometry::Settings attention_settings() const;
  Geometry::Settings attention_settings(int64_t kv_heads, int64_t head_size,
                                        const std::optional<Config>& rotary) const;
  /// By rope_freqs, in which GGUF keeps the llama3 and proportional schemes.
  void divide_frequencies(RotaryScheme& rotary) const;
  /// As layer_types says or, without that, `usual`. The only other type is full_attention.
  bool is_of_type(int64_t layer, std::string_view type, bool usual) const;
  /// sliding_window, if layer_types says so or, without that, if `slides`.
  int64_t window(int64_t layer, bool slides) const;
  /// The geometry with this window and these heads, which is made from `settings` if it is new.
  Geometry& geometry(Geometry::Settings settings, int64_t window = kMaxPosition);
  template <class Kind>
  Kind& group(std::unique_ptr<Kind> own) {
    return static_cast<Kind&>(*network.groups.emplace_back(std::move(own)));
  }

  // These add a block, with the usual norm before it.
  SelfAttention& add_attention(int64_t layer, Geometry& geometry, Biases biases,
                               const SelfAttention::Kind& kind = {});
  GatedMlp& add_mlp(int64_t layer, Gate gate,
                    std::string_view norm_name = "post_attention_layernorm");
  /// With no experts yet.
  Mixture& add_mixture(int64_t layer, const std::string& router, int64_t experts,
                       bool biased = false);
  template <class Kind>
  Kind& add(std::unique_ptr<Kind> block) {
    return static_cast<Kind&>(*network.blocks.emplace_back(std::move(block)));
  }

  std::unique_ptr<GatedMlp> mlp(int64_t layer, const std::string& module, int64_t inner, Gate gate);
  /// Whether they are stored one by one, stacked, or stacked with gate and up together.
  void load_experts(int64_t layer, int64_t inner, Gate gate, Mixture& mixture,
                    std::string_view module = "mlp.experts.");

  Network finish();

  const Config config;
  Loader& loader;
  const int64_t width;
  const int64_t layers;
  Network network;

 private:
  Loader::Precision precision(int64_t layer) const;
  std::shared_ptr<Weights> vocabulary_weights(const std::string& name, bool head);

  const float norm_shift_;
  const std::vector<std::string> layer_types_ = config.texts("layer_types");
  const bool tied_;
  std::map<std::array<int64_t, 3>, Geometry*> geometries_;  // by window and heads
};

}  // namespace foveal
