// Divides the ops on the engine's cache among threads. ModelBackend says what each one does.
#pragma once

#include "backends/cpu/scratch.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu {

int64_t cache_page_bytes(const CacheShape& shape);
Tiling cache_tiling(const CacheShape& shape);

void store_in_cache(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const Cache& cache);
void load_from_cache(const Cache& cache, const Tensor& slots, const Tensor& out);
void attend_to_cache(const Plan& plan, const HeadParts& queries, const Cache& cache,
                     const Array& sinks, const Tensor& out, ScratchMemory& scratch);

}  // namespace foveal::cpu
