// What each target compiles for the engine's cache.
#pragma once

#include "backends/cpu/attention/kernels.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu {

struct CacheRun : AttentionRun {
  const HeadParts& queries;
  const Cache& cache;
};

struct CacheKernels {
  int64_t tile_rows;
  int64_t (*head_bytes)(const CacheShape& shape);  // of one page
  void (*store)(const HeadParts& keys, const Tensor& values, const int64_t* slots, Range tokens,
                int64_t head, const Cache& cache);
  void (*load_key)(const Cache& cache, int64_t slot, float* out);

  int64_t (*scratch_bytes)(const Plan& plan, const CacheShape& shape);  // for one thread
  /// A task has one head.
  void (*attend)(const CacheRun& run, const Task& task, std::byte* scratch, Worker worker);
  void (*merge)(const CacheRun& run, const Task& merge);
};

struct FloatCacheKernels {
  const CacheKernels& (*of)(DType dtype);
};
struct ByteCacheKernels : CacheKernels {};

}  // namespace foveal::cpu
