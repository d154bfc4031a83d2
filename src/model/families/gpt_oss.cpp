// gpt-oss: a sink logit for each head, every other layer a window, and experts with biases.
#include "model/builder.hpp"

namespace foveal {
namespace {

/// Safetensors keep gate and up as alternating rows, in MXFP4 or else transposed.
void load_fused_experts(Builder& builder, int64_t layer, int64_t inner, Gate gate,
                        Mixture& mixture) {
  Loader& loader = builder.loader;
  const int64_t count = mixture.router->outputs;
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto load = [&](std::string_view module, int64_t outputs, int64_t inputs, int64_t part,
                          int64_t parts) {
      const std::string name = Builder::name(layer, "mlp.experts.").append(module);
      const StoredMatrix all =
          loader.has(name + "_blocks")
              ? loader.mxfp4_matrix(name, {count, parts * outputs, inputs}, expert)
              : transposed(loader.plain_matrix(name, {count, inputs, parts * outputs}, expert));
      Row bias = loader.row(name + "_bias", {count, parts * outputs}, expert).from(part);
      bias.stride *= parts;
      return loader.projection(all.part(part, outputs, parts), bias);
    };
    const int64_t width = builder.width;
    mixture.experts.gate_and_up.push_back(loader.declare_expert(
        {load("gate_up_proj", inner, width, 0, 2), load("gate_up_proj", inner, width, 1, 2)},
        gate));
    mixture.experts.down.push_back(loader.declare_expert({load("down_proj", width, inner, 0, 1)}));
  }
}

}  // namespace

Network build_gpt_oss(const Config& given, Loader& loader) {
  Builder builder(given, loader, R"({
      "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
      "max_position_embeddings": 131072, "num_experts_per_tok": 4,
      "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                          "original_max_position_embeddings": 4096}})");
  const Config& config = builder.config;
  const Geometry::Settings settings = builder.attention_settings();
  const bool biased = config.flag("attention_bias", true);
  const int64_t inner = builder.size("intermediate_size");
  const Gate gate{Gate::kClampedSilu, static_cast<float>(config.positive("swiglu_alpha", 1.702)),
                  static_cast<float>(config.positive("swiglu_limit", 7))};
  for (int64_t layer = 0; layer < builder.layers; ++layer) {
    Geometry& geometry = builder.geometry(settings, builder.window(layer, layer % 2 == 0));
    builder.add_attention(layer, geometry, {biased, biased}).sinks =
        loader.array(Builder::name(layer, "self_attn.sinks"), geometry.heads().query_heads);

    Mixture& mixture =
        builder.add_mixture(layer, "mlp.router", builder.size("num_local_experts"), true);
    mixture.experts.routing.normalized = true;
    if (loader.has(Builder::name(layer, "mlp.experts.gate_proj.weight"))) {
      builder.load_experts(layer, inner, gate, mixture);
    } else {
      load_fused_experts(builder, layer, inner, gate, mixture);
    }
  }
  return builder.finish();
}

}  // namespace foveal
