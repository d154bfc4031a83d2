// What the model backends of both GPUs share: the layout of the KV cache, and ops that move rows.
#pragma once

#include "backends/gpu/move.hpp"
#include "backends/gpu/weight_layout.hpp"
#include "core/error.hpp"

namespace foveal::gpu {

/// A slot holds each head's key, RoPE key and, unless it is a latent, value.
inline int64_t head_features(const KvCacheShape& shape) {
  return shape.heads.head_size + shape.heads.rope_size +
         (shape.latent ? 0 : shape.heads.value_size);
}

class CacheViews {
 public:
  explicit CacheViews(const KvCache& cache) : heads_(cache.heads), slots_(cache.pages) {
    const int64_t size = head_features(cache);
    slots_.dtype = cache.dtype;
    slots_.rank = 3;
    slots_.shape = {cache.pages.shape[0] * kPageSize, heads_.kv_heads, size};
    slots_.strides = {heads_.kv_heads * size, size, 1};
    first_value_ = size - (cache.latent ? size : heads_.value_size);
  }

  // [slots, heads, size]
  Tensor whole_keys() const { return features(0, heads_.head_size + heads_.rope_size); }
  Tensor keys() const { return features(0, heads_.head_size); }
  Tensor rope() const { return features(heads_.head_size, heads_.rope_size); }
  Tensor values() const { return features(first_value_, heads_.value_size); }

  /// With all but its queries.
  Problem complete(Problem problem) const {
    require(!problem.mask, "only the CPU runs bidirectional spans");
    problem.k = in_pages(keys());
    problem.v = in_pages(values());
    if (heads_.rope_size > 0) problem.k_rope = in_pages(rope());
    return problem;
  }

 private:
  static Rows in_pages(const Tensor& slots) {
    Rows rows(insert_axis(slots, 0), false);
    rows.batch_stride = kPageSize * rows.token_stride;
    return rows;
  }

  Tensor features(int64_t first, int64_t size) const {
    return slice(slots_, 2, {first, first + size});
  }

  Heads heads_;
  Tensor slots_;
  int64_t first_value_;
};

class Backend : public ModelBackend {
 public:
  WeightsSummary summarize(std::span<const Projection> parts, Gate gate) const override {
    return gpu::summarize(parts, gate);
  }
  void norm_gate_add(const NormGateAdd& how, const Tensor& out) override {
    move(move_for(how, out));
  }
  void gather_features(const Tensor& x, const Tensor& order, const Tensor& out) override {
    const auto features_first = [](Tensor rows) {
      std::swap(rows.shape[0], rows.shape[1]);
      std::swap(rows.strides[0], rows.strides[1]);
      return with_heads(rows);
    };
    move({.from = {features_first(x)}, .to = features_first(out), .gather = &order});
  }

  int64_t page_bytes(const KvCacheShape& shape) const override {
    require(shape.dtype != DType::kInt8,
            "kv_dtype is int8, but on a GPU must be float32, float16 or bfloat16");
    return kPageSize * shape.heads.kv_heads * head_features(shape) * size_of(shape.dtype);
  }
  /// A GPU divides requests by itself, so the planner need cut nothing.
  Tiling tiling(const KvCacheShape& /*shape*/) const override {
    return {.least_rows = kMaxPosition, .most_rows = kMaxPosition};
  }
  void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
             const KvCache& cache) override {
    const CacheViews views(cache);
    move({.from = keys[0], .to = views.keys(), .scatter = &slots});
    move({.from = keys[1], .to = views.rope(), .scatter = &slots});
    if (!cache.latent) move({.from = {values}, .to = views.values(), .scatter = &slots});
  }
  void load_keys(const KvCache& cache, const Tensor& slots, const Tensor& out) override {
    move({.from = {CacheViews(cache).whole_keys()}, .to = with_heads(out), .gather = &slots});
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
