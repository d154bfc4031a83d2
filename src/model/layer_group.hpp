#pragma once

#include "model/footprint.hpp"
#include "model/forward.hpp"

namespace foveal {

struct CacheOptions {
  DType dtype = DType::kFloat32;
  Ring ring;
  bool deterministic = false;
};

/// What layers of one shape keep of a sequence. They share one of these, and so plan once per step.
class LayerGroup {
 public:
  virtual ~LayerGroup() = default;

  /// Gives the index of the new layer's cache.
  size_t add_layer() { return layers_++; }

  /// A layer's output projection can be cut only at multiples of this many inputs.
  void constrain(int64_t block) { block_ = std::max(block_, block); }
  /// Keeps this rank's heads.
  virtual void divide(Rank rank) = 0;
  /// Among those of the whole model.
  Range own_heads() const { return own_heads_; }
  Range own_key_heads() const { return own_key_heads_; }

  /// Joins the pools that suit it, or starts them.
  virtual void configure(const ModelBackend& backend, const CacheOptions& options,
                         std::vector<Footprint::Pool>& pools) = 0;
  /// `pages` has the size of each pool.
  virtual void allocate(ModelBackend& backend, std::span<const int64_t> pages, int64_t context) = 0;
  /// Before the blocks of each step.
  virtual void prepare(const Forward& forward) = 0;

 protected:
  size_t layers_ = 0;
  int64_t block_ = 1;
  Range own_heads_, own_key_heads_;
};

}  // namespace foveal
