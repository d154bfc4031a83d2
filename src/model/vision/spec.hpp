// A vision tower as its checkpoint describes it. Its tokens are patches, in an order that puts the
// merge * merge of each image token together: by the token's row and column, then by their own.
#pragma once

#include "model/spec.hpp"

namespace foveal::engine {

/// Of patches, or of one patch's place among them.
struct Grid {
  int64_t rows = 0, columns = 0;

  int64_t size() const { return rows * columns; }
};

struct LearnedPositions {
  enum Kind {
    kSquare,  // [side, side, width], which is stretched over the image
    kAxes,    // [2, side, width]: the sum of a column's and a row's
  };

  /// `out` has the tower's width, and holds zeros.
  void add(Grid patches, Grid place, std::span<float> out) const;

  Kind kind = kSquare;
  int64_t side = 0;
  std::vector<float> table;
};

struct VisionSpec {
  int64_t width() const { return patch_embedding.outputs(); }
  /// The side, in pixels, of the square that one token of the language model stands for.
  int64_t token_size() const { return patch_size * merge; }

  int64_t patch_size = 0;
  int64_t merge = 1;
  int64_t image_size = 0;  // if it takes only squares of this side

  std::array<float, 3> mean{0.5, 0.5, 0.5}, deviation{0.5, 0.5, 0.5};  // of pixels from 0 to 1
  bool channels_last = false;                                          // within a patch
  NormSpec pixel_norm;
  Linear patch_embedding;
  NormSpec embedding_norm;
  LearnedPositions positions;
  /// The last is a Projector, as are any that give features for DeepStack.
  std::vector<std::unique_ptr<const Block>> blocks;

  int64_t output_width = 0;  // of all projectors together
  Format weight_format = Format::kFloat32;
};

}  // namespace foveal::engine
