// A KV cache as [slot, head, feature]: that of any GPU, and that of sparse attention on the CPU.
#pragma once

#include "core/error.hpp"
#include "core/model_backend.hpp"

namespace foveal {

/// In int8, so many features share a scale.
inline constexpr int kScaleGroup = 32;

/// The elements that so many features take. In int8, their float32 scales follow them, and both are
/// padded to 16 bytes.
inline int64_t stored_size(DType dtype, int64_t features) {
  if (dtype != DType::kInt8) return features;
  return round_up(features, 16) + round_up(4 * ceil_div(features, kScaleGroup), 16);
}

/// A slot holds each head's key, RoPE key and, unless it is a latent, value.
inline int64_t head_elements(const KvCacheShape& shape) {
  const auto stored = [&](int64_t features) { return stored_size(shape.dtype, features); };
  return stored(shape.heads.head_size) + stored(shape.heads.rope_size) +
         (shape.latent ? 0 : stored(shape.heads.value_size));
}

inline int64_t page_bytes_in_rows(const KvCacheShape& shape) {
  require(!shape.in_rows || !is_quantized(shape.dtype), "kv_dtype is ", shape.dtype,
          ", but for sparse attention must be float32, float16 or bfloat16");
  return shape.page_size * shape.heads.kv_heads * head_elements(shape) * size_of(shape.dtype);
}

class CacheRows {
 public:
  explicit CacheRows(const KvCache& cache)
      : heads_(cache.heads), page_size_(cache.page_size), slots_(cache.pages) {
    const int64_t size = head_elements(cache);
    slots_.dtype = cache.dtype;
    slots_.rank = 3;
    slots_.shape = {cache.pages.shape[0] * page_size_, heads_.kv_heads, size};
    slots_.strides = {heads_.kv_heads * size, size, 1};
    first_value_ = cache.latent ? 0 : size - stored_size(cache.dtype, heads_.value_size);
  }

  // [slots, heads, size]
  Tensor keys() const { return features(0, heads_.head_size); }
  Tensor rope() const {
    return features(stored_size(slots_.dtype, heads_.head_size), heads_.rope_size);
  }
  Tensor values() const { return features(first_value_, heads_.value_size); }

  /// With all but its queries.
  Problem complete(Problem problem) const {
    problem.k = in_pages(keys());
    problem.v = in_pages(values());
    if (heads_.rope_size > 0) problem.k_rope = in_pages(rope());
    return problem;
  }

  Selection complete(Selection selection) const {
    selection.k = in_pages(keys());
    return selection;
  }

 private:
  Rows in_pages(const Tensor& slots) const {
    Rows rows(insert_axis(slots, 0), false);
    rows.batch_stride = page_size_ * rows.token_stride;
    return rows;
  }

  Tensor features(int64_t first, int64_t size) const {
    return slice(slots_, 2, {first, first + size});
  }

  Heads heads_;
  int64_t page_size_;
  Tensor slots_;
  int64_t first_value_;
};

}  // namespace foveal
