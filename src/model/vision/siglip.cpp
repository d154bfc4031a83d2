// SigLIP, which takes squares of one size. SmolVLM (Idefics3) follows it with a pixel shuffle, and
// Gemma 3 with average pooling.
#include "model/vision/builder.hpp"

namespace foveal::engine::siglip {
namespace {

constexpr std::string_view kOfSmolVlm =
    R"({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32,)";
constexpr std::string_view kOfGemma =
    R"({"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16,)";
constexpr std::string_view kOfBoth = R"(
    "model_type": "siglip", "intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})";

void rename(Loader& loader) {
  loader.rename({{"^vision_tower.", ""},
                 {"^vision_model.", ""},
                 {"^embeddings.patch_embedding", "patch_embd"},
                 {"^embeddings.position_embedding", "position_embd"},
                 {"^encoder.layers.", "model.layers."},
                 {"^post_layernorm", "post_ln"},
                 {".layer_norm1.", ".input_layernorm."},
                 {".layer_norm2.", ".post_attention_layernorm."},
                 {".ln2.", ".post_attention_layernorm."},
                 {".out_proj.", ".o_proj."},
                 {".fc1.", ".up_proj."},
                 {".fc2.", ".down_proj."},
                 {"^connector.modality_projection.proj", "mm.model.fc"},
                 {"^multi_modal_projector.mm_", "mm."},
                 {"input_projection_weight", "input_projection.weight"}});
}

int64_t merge_of(const Config& given, bool is_gemma, bool is_gguf, int64_t side) {
  if (!is_gemma || is_gguf) {
    return given.integer("scale_factor", 1, kMaxMerge, is_gemma ? 4 : 2);
  }
  const int64_t tokens = given.integer("mm_tokens_per_image", 1, side * side, 256);
  return side / std::llround(std::sqrt(tokens));
}

void add_pooling(VisionBuilder& builder, Projector& projector, int64_t outputs) {
  Loader& loader = builder.loader;
  projector.pooling_factor = 1 / static_cast<float>(projector.patches);
  projector.merged_norm = {loader.floats("mm.soft_emb_norm.weight", {builder.width}),
                           builder.epsilon()};
  for (float& gain : projector.merged_norm.gain) gain += loader.is_gguf() ? 0 : 1;
  const std::string name = "mm.input_projection.weight";
  loader.row(name, {builder.width, outputs});  // refuses all but floats
  projector.output = loader.projection(transposed(loader.matrix(name, {builder.width, outputs})),
                                       {}, Loader::Precision::kExact);
}

VisionSpec build(const Config& given, Loader& loader) {
  const bool is_gemma = given.text("model_type") == "gemma3";
  rename(loader);
  VisionBuilder builder(given, loader,
                        std::string(is_gemma ? kOfGemma : kOfSmolVlm).append(kOfBoth),
                        Builder::Norms::kBefore);
  VisionSpec& vision = builder.vision;
  vision.image_size = builder.config.integer("image_size", vision.patch_size, 4096);
  const int64_t side = vision.image_size / vision.patch_size;
  vision.merge = merge_of(given, is_gemma, loader.is_gguf(), side);
  if (side % vision.merge != 0 || vision.merge > kMaxMerge) {
    given.refuse("cannot merge ", side, " patches in a row by ", vision.merge);
  }
  builder.read_patch_embedding(1, true);
  builder.read_square_positions(side);
  const AttentionSpec attention =
      builder.attention(builder.width / builder.size("num_attention_heads"));
  for (int64_t layer = 0; layer < builder.layers; ++layer) builder.add_vit_layer(layer, attention);

  Projector& projector = builder.add_projector();
  projector.norm = builder.norm("post_ln", builder.width);
  vision.output_width = text_width(given);
  if (is_gemma) {
    add_pooling(builder, projector, vision.output_width);
  } else {
    projector.output =
        loader.linear("mm.model.fc", vision.output_width, projector.patches * builder.width);
  }
  return builder.finish_tower();
}

const RegisteredVisionFamily kFamily({{"idefics3", "smolvlm", "gemma3"},
                                      build,
                                      {{"idefics3", "idefics3"}, {"gemma3", "gemma3"}}});

}  // namespace
}  // namespace foveal::engine::siglip
