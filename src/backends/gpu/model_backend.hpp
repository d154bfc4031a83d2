// What the model backends of both GPUs share: the ops that move rows.
#pragma once

#include "backends/gpu/move.hpp"
#include "backends/gpu/weight_layout.hpp"
#include "core/cache_rows.hpp"
#include "core/draws.hpp"

namespace foveal::gpu {

class Backend : public ModelBackend, public TokenDrawer {
 public:
  WeightsSummary summarize(std::span<const Projection> parts, Gate gate) const override {
    return gpu::summarize(parts, gate);
  }
  void norm_gate_add(const NormGateAdd& how, const Tensor& out) override {
    move(move_for(how, out));
  }
  void rotate(const HeadPart& part, const Tensor& out) override { move({.from = part, .to = out}); }
  void gather_features(const Tensor& x, const Tensor& order, const Tensor& out) override {
    const auto features_first = [](Tensor rows) {
      std::swap(rows.shape[0], rows.shape[1]);
      std::swap(rows.strides[0], rows.strides[1]);
      return with_heads(rows);
    };
    move({.from = {features_first(x)}, .to = features_first(out), .gather = &order});
  }

  int64_t page_bytes(const KvCacheShape& shape) const override {
    require(shape.dtype != DType::kInt4,
            "kv_dtype is int4, but on a GPU must be float32, float16, bfloat16 or int8");
    return page_bytes_in_rows(shape);
  }
  /// A GPU divides requests by itself, so the planner need cut nothing.
  Tiling tiling(const KvCacheShape& /*shape*/) const override {
    return {.least_rows = kMaxPosition, .most_rows = kMaxPosition};
  }
  void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
             const KvCache& cache) override {
    const CacheRows views(cache);
    move({.from = keys[0], .to = views.keys(), .scatter = &slots, .independent = true});
    move({.from = keys[1], .to = views.rope(), .scatter = &slots, .independent = true});
    if (!cache.latent)
      move({.from = {values}, .to = views.values(), .scatter = &slots, .independent = true});
  }
  void load_keys(const KvCache& cache, const Tensor& slots, const Tensor& out) override {
    const CacheRows views(cache);
    for (Range own; const Tensor& part : {views.keys(), views.rope()}) {
      own = {own.end, own.end + part.shape[2]};
      move({.from = {part}, .to = with_heads(slice(out, 1, own)), .gather = &slots});
    }
  }

 private:
  virtual void move(const Move& move) = 0;
};

/// Of a contiguous tensor on the host.
inline std::span<const std::byte> bytes_in(const Tensor& host) {
  const int64_t size = count_elements(host) * size_of(host.dtype);
  return {static_cast<const std::byte*>(host.data), static_cast<size_t>(size)};
}

}  // namespace foveal::gpu
