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

  /// Joins the pools that suit it, or starts them.
  virtual void configure(const ModelBackend& backend, const CacheOptions& options,
                         std::vector<Footprint::Pool>& pools) = 0;
  /// `pages` has the size of each pool.
  virtual void allocate(ModelBackend& backend, std::span<const int64_t> pages, int64_t context) = 0;
  /// Before the blocks of each step.
  virtual void prepare(const Forward& forward) = 0;

 protected:
  size_t layers_ = 0;
};

}  // namespace foveal
