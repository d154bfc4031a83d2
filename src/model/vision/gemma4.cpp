// Gemma 4's tower has the layers of its language model, with RoPE by column and row, and in the
// small models with bounds on each projection. The unified model has no layers: it embeds whole
// tokens.
#include "model/blocks/mlp.hpp"
#include "model/vision/builder.hpp"

namespace foveal::engine::gemma4_vision {
namespace {

constexpr std::string_view kTower = R"({
    "model_type": "gemma4_vision", "hidden_size": 768, "intermediate_size": 3072, "patch_size": 16,
    "num_hidden_layers": 16, "num_attention_heads": 12, "hidden_activation": "gelu_pytorch_tanh"})";

void rename(Loader& loader) {
  loader.rename({{"^vision_tower.", ""},
                 {"^patch_embedder.input_proj", "patch_embd"},
                 {"^patch_embedder.position_embedding_table", "position_embd.weight"},
                 {"^encoder.layers.", "model.layers."},
                 {".linear.", "."},
                 {".attn_post_norm.", ".post_attention_layernorm."},
                 {".ln2.", ".pre_feedforward_layernorm."},
                 {".ffn_post_norm.", ".post_feedforward_layernorm."},
                 {"^embed_vision.embedding_projection", "mm.input_projection"},
                 {"^vision_embedder.", ""},
                 {"^patch_dense", "patch_embd"},
                 {"^patch_ln", "patch_norm."},
                 {"^pos_norm", "patch_norm.3"},
                 {"^pos_embedding", "position_embd.weight"}});
}

LearnedPositions read_positions(Loader& loader, int64_t width, bool axis_first) {
  const std::string name = "position_embd.weight";
  const std::vector<int64_t>& shape = loader.find(name).shape;
  const int64_t side =
      shape.size() == 3 ? std::clamp<int64_t>(shape[axis_first ? 1 : 0], 1, kMaxModelSize) : 1;
  if (axis_first) return {LearnedPositions::kAxes, side, loader.floats(name, {2, side, width})};
  const std::vector<float> given = loader.floats(name, {side, 2, width});
  std::vector<float> table(given.size());
  for (int64_t row = 0; row < 2 * side; ++row) {
    std::copy_n(&given[row * width], width, &table[(row % 2 * side + row / 2) * width]);
  }
  return {LearnedPositions::kAxes, side, std::move(table)};
}

/// Gemma pairs features within each half of a head. Swapping its middle quarters makes that the
/// usual pairing, and changes no product of a query and a key.
void swap_middle_quarters(Loader& loader, const std::string& name, int64_t heads, int64_t size) {
  if (!loader.has(name)) return;
  const StoredTensor& tensor = loader.find(name);
  if (tensor.shape.empty() || tensor.shape[0] != heads * size) return;  // which reading it refuses
  std::vector bytes(tensor.bytes.begin(), tensor.bytes.end());
  const int64_t quarter = std::ssize(bytes) / (4 * heads);
  for (int64_t head = 0; head < heads; ++head) {
    const auto second = bytes.begin() + (4 * head + 1) * quarter;
    std::swap_ranges(second, second + quarter, second + quarter);
  }
  loader.replace(name, tensor, std::move(bytes));
}

void add_layer(VisionBuilder& builder, int64_t layer, const AttentionSpec& attention) {
  const int64_t size = attention.heads.head_size;
  for (const auto& [side, heads] : {std::pair{"self_attn.q", attention.heads.query_heads},
                                    {"self_attn.k", attention.heads.kv_heads}}) {
    const std::string name = Builder::name(layer, side);
    swap_middle_quarters(builder.loader, name + "_norm.weight", 1, size);
    for (const char* part : {"_proj.weight", "_proj.scales", "_proj.biases"}) {
      swap_middle_quarters(builder.loader, name + part, heads, size);
    }
  }
  SelfAttention block(builder, layer, attention, {.head_norms = true});
  block.value_norm = builder.unit_norm(size);
  std::move(block).add_in_two(builder).output_norm =
      builder.norm(layer, "post_attention_layernorm");
  builder
      .add(GatedMlp(builder, layer, builder.activation("hidden_activation"),
                    "pre_feedforward_layernorm"))
      .output_norm = builder.norm(layer, "post_feedforward_layernorm");
}

VisionSpec build_unified(const Config& given, Loader& loader) {
  const Config config = given.object("vision_config");
  const int64_t width =
      config.integer(loader.is_gguf() ? "hidden_size" : "mm_embed_dim", 1, kMaxModelSize, 3840);
  const int64_t side =
      config.integer("patch_size", 1, 64, 16) * config.integer("pooling_kernel_size", 1, 4, 3);
  constexpr double kEpsilon = 1e-5;
  VisionSpec vision{.patch_size = side,
                    .mean = {0, 0, 0},
                    .deviation = {1, 1, 1},
                    .channels_last = !loader.is_gguf(),
                    .pixel_norm = layer_norm(loader, "patch_norm.1", 3 * side * side, kEpsilon),
                    .patch_embedding = loader.linear("patch_embd", width, 3 * side * side, true),
                    .embedding_norm = layer_norm(loader, "patch_norm.2", width, kEpsilon),
                    .positions = read_positions(loader, width, loader.is_gguf()),
                    .output_width = text_width(given)};
  auto projector = std::make_unique<Projector>();
  projector->norm = layer_norm(loader, "patch_norm.3", width, kEpsilon);
  projector->merged_norm = {std::vector<float>(width, 1),
                            static_cast<float>(config.positive("rms_norm_eps", 1e-6))};
  projector->output = loader.linear("mm.input_projection", vision.output_width, width);
  vision.blocks.push_back(std::move(projector));
  return vision;
}

VisionSpec build(const Config& given, Loader& loader) {
  rename(loader);
  if (given.text("model_type") == "gemma4_unified") return build_unified(given, loader);
  VisionBuilder builder(given, loader, kTower, Builder::Norms::kRms);
  const int64_t width = builder.width;
  VisionSpec& vision = builder.vision;
  vision.merge = builder.config.integer("pooling_kernel_size", 1, kMaxMerge, 3);
  vision.output_width = text_width(given);
  builder.read_patch_embedding(1, false);
  vision.positions = read_positions(loader, width, true);
  AttentionSpec attention =
      builder.attention(builder.size("head_dim", width / builder.size("num_attention_heads")));
  attention.rope = builder.axial_rope(attention, 100, Rope::kColumn, Rope::kRow);
  attention.scale = 1;
  for (int64_t layer = 0; layer < builder.layers; ++layer) add_layer(builder, layer, attention);

  Projector& projector = builder.add_projector();
  projector.pooling_factor =
      std::sqrt(static_cast<float>(width)) / static_cast<float>(projector.patches);
  if (loader.has("std_bias")) {
    projector.shift = loader.floats("std_bias", {width});
    for (float& value : projector.shift) value = -value;
    projector.gain = loader.floats("std_scale", {width});
  }
  projector.merged_norm = builder.unit_norm(width);
  projector.output = loader.linear("mm.input_projection", vision.output_width, width);
  return builder.finish_tower();
}

const RegisteredVisionFamily kFamily({{"gemma4", "gemma4_unified"},
                                      build,
                                      {{"gemma4v", "gemma4"}, {"gemma4uv", "gemma4_unified"}}});

}  // namespace
}  // namespace foveal::engine::gemma4_vision
