#pragma once

#include "runtime/placer.hpp"

namespace foveal::engine {

/// Qwen3-VL's DeepStack: an image's tokens get features from within its tower.
struct DeepStack final : Block {
  explicit DeepStack(int64_t layer) : layer(layer) {}

  /// So that it runs while the batch still has all its rows.
  Reach reach() const override { return Reach::kWritesCache; }
  Ties ties() const override { return {}; }
  bool is_sharded() const override { return false; }
  Layer place(Placer& /*placer*/) const override {
    return [this](Forward& forward, const Tensor&, const Tensor& out, bool) {
      forward.embed_images(1 + layer, out, true);
    };
  }

  int64_t layer;
};

}  // namespace foveal::engine
