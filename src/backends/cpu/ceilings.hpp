// What this machine can do at best, on foveal::threads() threads, to report speed against.
#pragma once

#include "foveal/tensor.hpp"

namespace foveal::cpu {

/// Operations per second of the dot instruction that serves `dtype`. Takes about 20 ms.
double measure_peak(DType dtype);

/// Bytes per second, reading `memory` once. It should be far larger than the caches.
double measure_bandwidth(std::span<const std::byte> memory);

struct CeilingKernels {
  double (*multiply)(int64_t rounds);                            // returns the number of operations
  void (*read)(std::span<const std::byte> memory, int streams);  // of equal, whole cache lines
};

struct ByteCeilingKernels {
  double (*multiply)(int64_t rounds);
};

}  // namespace foveal::cpu
