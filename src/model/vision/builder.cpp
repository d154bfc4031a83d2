#include "model/vision/builder.hpp"

#include "model/blocks/mlp.hpp"

namespace foveal::engine {

int64_t text_width(const Config& given) {
  return given.of_text_model().integer("hidden_size", 1, kMaxModelSize, 2304);  // Gemma's default
}

VisionBuilder::VisionBuilder(const Config& given, Loader& loader, std::string_view defaults,
                             Norms norms)
    : Builder(given.object("vision_config").with_defaults(defaults), loader, defaults, norms) {
  vision.patch_size = config.integer("patch_size", 1, kMaxPatchSize);
}

void VisionBuilder::read_patch_embedding(int64_t frames, bool biased) {
  const std::string name = "patch_embd.weight";
  const int64_t side = vision.patch_size;
  const int64_t inputs = 3 * side * side;
  const StoredTensor& tensor = loader.find(name);
  const bool is_linear = tensor.shape.size() <= 2;
  // So has a convolution of MLX's.
  vision.channels_last = !loader.is_gguf() && (is_linear || tensor.shape.back() == 3);

  // GGUF has a tensor for each frame.
  const int64_t together = loader.is_gguf() ? 1 : frames;
  const std::vector shape = is_linear ? std::vector{width, inputs}
                            : vision.channels_last
                                ? std::vector<int64_t>{width, together, side, side, 3}
                                : std::vector<int64_t>{width, 3, together, side, side};
  const int64_t run = vision.channels_last ? inputs : side * side;
  std::vector<float> sums;
  for (int64_t frame = 0; frame < frames; frame += together) {
    const std::vector<float> all =
        loader.floats(frame == 0 ? name : name + "." + std::to_string(frame), shape);
    sums.resize(width * inputs);
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      sums[index / (run * together) * run + index % run] += all[index];
    }
  }
  const std::span bytes = std::as_bytes(std::span(sums));
  loader.replace(name, {tensor.source, "F32", Format::kFloat32, {width, inputs}},
                 {bytes.begin(), bytes.end()});
  vision.patch_embedding =
      loader.linear("patch_embd", width, inputs, biased, Loader::Precision::kExact);
}

void VisionBuilder::read_square_positions(int64_t side) {
  vision.positions = {LearnedPositions::kSquare, side,
                      loader.floats("position_embd.weight", {side * side, width})};
}

AttentionSpec VisionBuilder::attention(int64_t head_size) const {
  const int64_t heads = size("num_attention_heads");
  const int64_t kv_heads = size("num_key_value_heads", heads);
  if (head_size < 4 || head_size > kMaxHeadSize || heads * head_size > kMaxModelSize ||
      heads % kv_heads != 0) {
    config.refuse("the vision tower cannot have ", heads, " heads of ", head_size,
                  " features over ", kv_heads, " KV heads");
  }
  return {.heads = {heads, kv_heads, head_size, head_size},
          .rope = Rope::none(),
          .scale = 1 / std::sqrt(static_cast<double>(head_size)),
          .sees_spans = true};
}

Rope VisionBuilder::axial_rope(const AttentionSpec& attention, double theta, Rope::Axis first,
                               Rope::Axis second) const {
  const int64_t size = attention.heads.head_size;
  if (size % 4 != 0) config.refuse("a head has ", size, " features, but needs a multiple of 4");
  if (const auto settings = rope_settings(config)) theta = settings->positive("rope_theta", theta);
  Rope rope;
  for (const Rope::Axis axis : {first, second}) {
    for (int64_t feature = 0; feature < size; feature += 4) {
      const double exponent = -static_cast<double>(feature) / static_cast<double>(size);
      rope.frequencies.push_back(std::pow(theta, exponent));
      rope.axes.push_back(axis);
    }
  }
  return rope;
}

void VisionBuilder::add_vit_layer(int64_t layer, const AttentionSpec& attention) {
  SelfAttention(*this, layer, attention, {true, true}).add_in_two(*this);
  add(GatedMlp::ungated(*this, layer, activation("hidden_act"))).norm =
      norm(layer, "post_attention_layernorm");
}

Projector& VisionBuilder::add_projector() {
  Projector& projector = add(Projector());
  projector.patches = vision.merge * vision.merge;
  return projector;
}

VisionSpec VisionBuilder::finish_tower() {
  vision.blocks = std::move(model.blocks);
  return std::move(vision);
}

}  // namespace foveal::engine
