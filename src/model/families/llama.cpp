// Llama 2 and 3, and Mistral, which adds a window.
#include "model/builder.hpp"

namespace foveal {
namespace {

Network build(Builder& builder, bool slides) {
  const Geometry::Settings settings = builder.attention_settings();
  const bool biased = builder.config.flag("attention_bias", false);
  const Gate gate = builder.activation("hidden_act");
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    Geometry& geometry = builder.geometry(settings, builder.window(layer, slides));
    builder.add_attention(layer, geometry, {biased, biased});
    builder.add_mlp(layer, gate);
  }
  return builder.finish();
}

}  // namespace

Network build_llama(const Config& config, Loader& loader) {
  Builder builder(config, loader);
  return build(builder, false);
}

Network build_mistral(const Config& config, Loader& loader) {
  Builder builder(config, loader, R"({"sliding_window": 4096, "num_key_value_heads": 8,
                                      "max_position_embeddings": 131072})");
  return build(builder, true);
}

}  // namespace foveal
