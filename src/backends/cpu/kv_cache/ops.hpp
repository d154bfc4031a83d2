// Divides the ops on the engine's KV cache among threads. ModelBackend says what each one does.
#pragma once

#include "backends/cpu/kv_cache/kernels.hpp"
#include "backends/cpu/scratch.hpp"

namespace foveal::cpu {

int64_t cache_page_bytes(const KvCacheShape& shape);
Tiling cache_tiling(const KvCacheShape& shape);

void store_in_cache(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const KvCache& cache);
void load_from_cache(const KvCache& cache, const Tensor& slots, const Tensor& out);
void attend_to_cache(const Plan& plan, const Problem& problem, const KvCacheOperands& operands,
                     ScratchMemory& scratch);

}  // namespace foveal::cpu
