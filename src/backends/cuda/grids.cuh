// Kernels that give each piece of their work a thread, or a warp.
#pragma once

#include "backends/cuda/ptx.cuh"
#include "core/arithmetic.hpp"

namespace foveal::cuda {

FOVEAL_DEVICE int64_t global_thread() { return block_index() * kThreads + thread_index(); }
FOVEAL_DEVICE int64_t global_warp() { return global_thread() / 32; }
FOVEAL_DEVICE int lane() { return thread_index() % 32; }

inline Grid threads_for(int64_t count, void* stream) { return {ceil_div(count, kThreads), stream}; }
inline Grid warps_for(int64_t count, void* stream) { return {ceil_div(count, kWarps), stream}; }

FOVEAL_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}

FOVEAL_DEVICE float warp_max(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = fmaxf(value, shuffle_xor(value, distance));
  return value;
}

template <class T>
FOVEAL_DEVICE T smaller(T a, T b) {
  return b < a ? b : a;
}

/// Uses the first kWarps floats of shared memory, which are free again after the next barrier.
FOVEAL_DEVICE float block_sum(float value) {
  auto* sums = reinterpret_cast<float*>(shared_memory());
  value = warp_sum(value);
  if (lane() == 0) sums[thread_index() / 32] = value;
  sync_block();
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace foveal::cuda
