// The caches of integers.
#include "backends/cpu/kv_cache/nibble_reader.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

const KvCacheKernels& kernels_for(DType dtype) {
  return dtype == DType::kInt8 ? kKvCacheKernels<BytePages>
                               : kKvCacheKernels<NibblePages, NibbleReader>;
}

constexpr ByteCacheKernels kKernels{{kernels_for}};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(ByteCacheKernels)
