// What vision towers share as they build a VisionSpec. Each first gives its layers' tensors the
// names of a language model's, and the others those of an mmproj file.
#pragma once

#include "model/blocks/projector.hpp"
#include "model/blocks/self_attention.hpp"
#include "model/vision/family.hpp"

namespace foveal::engine {

inline constexpr int64_t kMaxPatchSize = 256;
inline constexpr int64_t kMaxMerge = 16;

/// The width of the language model that the tower is for.
int64_t text_width(const Config& given);

class VisionBuilder : public Builder {
 public:
  VisionBuilder(const Config& given, Loader& loader, std::string_view defaults, Norms norms);

  /// In float32. Of a convolution over so many frames, a still image takes the sum.
  void read_patch_embedding(int64_t frames, bool biased);
  void read_square_positions(int64_t side);
  /// Among all patches, with no position embedding.
  AttentionSpec attention(int64_t head_size) const;
  /// The first half of a head's pairs turns by one axis, and the rest by the other.
  Rope axial_rope(const AttentionSpec& attention, double theta, Rope::Axis first,
                  Rope::Axis second) const;
  /// LayerNorms before attention and before an MLP with no gate, and biases throughout.
  void add_vit_layer(int64_t layer, const AttentionSpec& attention);
  Projector& add_projector();
  VisionSpec finish_tower();

  VisionSpec vision;
};

}  // namespace foveal::engine
