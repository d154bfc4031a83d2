// The engine's cache on a GPU.
#pragma once

#include "core/error.hpp"
#include "core/model_backend.hpp"

namespace foveal::gpu {

/// A GPU divides requests by itself, so the planner need cut nothing.
inline constexpr Tiling kUncut{.least_rows = kMaxPosition, .most_rows = kMaxPosition};

/// A slot holds each head's key, rotary key and, unless it is a latent, value.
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

  static int64_t page_bytes(const KvCacheShape& shape) {
    require(shape.dtype != DType::kInt8,
            "kv_dtype is int8, but on a GPU must be float32, float16 or bfloat16");
    return kPageSize * shape.heads.kv_heads * head_features(shape) * size_of(shape.dtype);
  }

  // [slots, heads, size]
  Tensor whole_keys() const { return features(0, heads_.head_size + heads_.rope_size); }
  Tensor keys() const { return features(0, heads_.head_size); }
  Tensor rope() const { return features(heads_.head_size, heads_.rope_size); }
  Tensor values() const { return features(first_value_, heads_.value_size); }

  /// With all but its queries.
  Problem complete(Problem problem) const {
    require(!problem.mask, "only the CPU runs draft trees and bidirectional spans");
    problem.k = in_pages(keys());
    problem.v = in_pages(values());
    if (heads_.rope_size > 0) problem.k_rope = in_pages(rope());
    return problem;
  }

 private:
  static int64_t head_features(const KvCacheShape& shape) {
    return shape.heads.head_size + shape.heads.rope_size +
           (shape.latent ? 0 : shape.heads.value_size);
  }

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

}  // namespace foveal::gpu
