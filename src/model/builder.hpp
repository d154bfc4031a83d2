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
  /// sliding_window, if layer_types says so or, without that, if `slides`.
  int64_t window(int64_t layer, bool slides) const;
  /// The geometry with this window, which is made from `settings` if it is the first.
  Geometry& geometry(Geometry::Settings settings, int64_t window = kMaxPosition);

  // These add a block, with the usual norm before it.
  SelfAttention& add_attention(int64_t layer, Geometry& geometry, Biases biases);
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
  void load_experts(int64_t layer, int64_t inner, Gate gate, Mixture& mixture);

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
  std::map<int64_t, Geometry*> geometries_;  // by window
};

}  // namespace foveal
