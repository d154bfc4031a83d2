// Partial loads and stores for instruction sets with no masked ones.
#pragma once

#include "backends/cpu/simd/types.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Out of line, so that the loops that rarely need it keep their registers.
template <class Vector>
[[gnu::noinline, gnu::cold]] Vector copy_prefix(const void* source, int64_t bytes) {
  Vector vector{};
  if (bytes > 0) std::memcpy(&vector, source, bytes);
  return vector;
}

template <class Vector>
FOVEAL_INLINE Vector load_prefix(const void* source, int64_t bytes) {
  if (bytes >= int64_t{sizeof(Vector)}) return load_whole<Vector>(source);
  if constexpr (sizeof(Vector) == 32) {  // what a head of 40 or 72 leaves of 16-bit values
    using Quarters = uint64_t __attribute__((vector_size(32)));
    if (bytes == 16) {
      const auto* half = static_cast<const std::byte*>(source);
      return bit_cast<Vector>(Quarters{load_whole<uint64_t>(half), load_whole<uint64_t>(half + 8)});
    }
  }
  return copy_prefix<Vector>(source, bytes);
}

template <class Vector>
FOVEAL_INLINE void store_prefix(void* destination, Vector vector, int64_t bytes) {
  if (bytes >= int64_t{sizeof(Vector)}) {
    std::memcpy(destination, &vector, sizeof(Vector));
  } else if (bytes > 0) {
    std::memcpy(destination, &vector, bytes);
  }
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
