// The tower of Qwen3-VL and Qwen3.5 takes an image of any size, with RoPE by row and column. The
// first also projects the output of some inner layers (DeepStack).
#include "model/vision/builder.hpp"

namespace foveal::engine::qwen3_vl {
namespace {

std::string defaults_of(const Config& given) {
  const Config vision = given.object("vision_config");
  const auto own = [&](const std::string& key, int64_t usual) {
    return std::to_string(vision.integer(key, 1, kMaxModelSize, usual));
  };
  const bool has_deep_stack = given.text("model_type").starts_with("qwen3_vl");
  return R"({"num_hidden_layers": )" + own("depth", 27) + R"(, "num_attention_heads": )" +
         own("num_heads", 16) + R"(, "deepstack_visual_indexes": )" +
         (has_deep_stack ? "[8, 16, 24]" : "[]") + R"(,
      "model_type": "qwen3_vl", "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16,
      "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
      "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})";
}

void rename(Loader& loader) {
  loader.rename({{"^visual.", ""},
                 {"^vision_tower.", ""},
                 {"^patch_embed.proj", "patch_embd"},
                 {"^pos_embed", "position_embd"},
                 {"^blocks.", "model.layers."},
                 {".norm1.", ".input_layernorm."},
                 {".norm2.", ".post_attention_layernorm."},
                 {".ln2.", ".post_attention_layernorm."},
                 {".attn.qkv.", ".self_attn.qkv_proj."},
                 {".attn.proj.", ".self_attn.o_proj."},
                 {".mlp.linear_fc1.", ".mlp.up_proj."},
                 {".mlp.linear_fc2.", ".mlp.down_proj."},
                 {".linear_fc", ".fc"},
                 {"^deepstack_merger_list.", "deepstack."},
                 {"^post_ln.", "merger.norm."},
                 {"^mm.0.", "merger.fc1."},
                 {"^mm.2.", "merger.fc2."}});
}

void add_merger(VisionBuilder& builder, const std::string& name, int64_t outputs, int64_t part) {
  Projector& projector = builder.add_projector();
  const int64_t inner = projector.patches * builder.width;
  if (part == 0) projector.norm = builder.norm(name + ".norm", builder.width);
  if (part > 0) projector.merged_norm = builder.norm(name + ".norm", inner);
  projector.hidden = {{builder.loader.linear(name + ".fc1", inner, inner, true)},
                      {Gate::kExactGelu}};
  projector.output = builder.loader.linear(name + ".fc2", outputs, inner, true);
  projector.part = part;
  builder.vision.output_width += outputs;
}

VisionSpec build(const Config& given, Loader& loader) {
  rename(loader);
  VisionBuilder builder(given, loader, defaults_of(given), Builder::Norms::kBefore);
  const Config& config = builder.config;
  builder.vision.merge = config.integer("spatial_merge_size", 1, kMaxMerge);
  builder.read_patch_embedding(config.integer("temporal_patch_size", 1, 8), true);
  builder.read_square_positions(
      loader.is_gguf() ? builder.size("image_size") / builder.vision.patch_size
                       : std::llround(std::sqrt(builder.size("num_position_embeddings"))));
  AttentionSpec attention = builder.attention(builder.width / builder.size("num_attention_heads"));
  attention.rope = builder.axial_rope(attention, 1e4, Rope::kRow, Rope::kColumn);

  const int64_t outputs = text_width(given);
  const std::vector<int64_t> tapped = config.integers("deepstack_visual_indexes");
  for (int64_t layer = 0, part = 0; layer < builder.layers; ++layer) {
    builder.add_vit_layer(layer, attention);
    const auto found = std::ranges::find(tapped, layer);
    if (found == tapped.end()) continue;
    const int64_t number = loader.is_gguf() ? layer : found - tapped.begin();
    add_merger(builder, "deepstack." + std::to_string(number), outputs, ++part);
  }
  add_merger(builder, "merger", outputs, 0);
  return builder.finish_tower();
}

const RegisteredVisionFamily kFamily({{"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"},
                                      build,
                                      {{"qwen3vl_merger", "qwen3_vl"}}});

}  // namespace
}  // namespace foveal::engine::qwen3_vl
