// What each target compiles for the engine's KV cache.
#pragma once

#include "backends/cpu/attention/kernels.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu {

struct KvCacheOperands {
  const HeadParts& queries;
  const KvCache& cache;
};

struct KvCacheKernels {
  AttentionKernels attention;
  int64_t (*head_bytes)(const KvCacheShape& shape);  // of one page
  void (*store)(const HeadParts& keys, const Tensor& values, const int64_t* slots, Range tokens,
                int64_t head, const KvCache& cache);
  void (*load_key)(const KvCache& cache, int64_t slot, float* out);
};

struct FloatCacheKernels {
  const KvCacheKernels& (*of)(DType dtype);
};
struct ByteCacheKernels : FloatCacheKernels {};

}  // namespace foveal::cpu
