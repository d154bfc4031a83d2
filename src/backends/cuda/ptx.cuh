// All that kernels know of the device: threads, barriers, shuffles, asynchronous copies and matrix
// fragments. tests/cuda/stand_in has a twin of this file that runs them on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/runtime.hpp"

#define FOVEAL_DEVICE __device__ __forceinline__
/// With few enough registers that an SM holds so many blocks.
#define FOVEAL_KERNEL_FOR(blocks) __global__ __launch_bounds__(kThreads, blocks)
#define FOVEAL_KERNEL FOVEAL_KERNEL_FOR(1)
#define FOVEAL_ARGUMENTS const __grid_constant__

namespace foveal::cuda {

/// Knowing its range spares the compiler the sign of each quotient.
FOVEAL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x % kThreads); }
FOVEAL_DEVICE int64_t block_index() { return blockIdx.x; }
FOVEAL_DEVICE void sync_block() { __syncthreads(); }
FOVEAL_DEVICE void sync_warp() { __syncwarp(); }
FOVEAL_DEVICE bool any_in_warp(bool holds) { return __any_sync(~0U, holds) != 0; }
FOVEAL_DEVICE float shuffle_xor(float value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

FOVEAL_DEVICE std::byte* shared_memory() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<std::byte*>(memory);
}

FOVEAL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// 16 aligned bytes or, unless `present`, zeros.
FOVEAL_DEVICE void copy_async(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(present ? 16 : 0)
               : "memory");
}

/// Likewise, 4 or 8.
template <int kBytes>
FOVEAL_DEVICE void copy_few_async(void* shared, const void* global, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "n"(kBytes), "r"(present ? kBytes : 0)
               : "memory");
}

FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Until at most the latest kPending of this thread's commits are unfinished.
template <int kPending>
FOVEAL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Four 8 by 8 matrices of 16-bit elements. Lane l names row l % 8 of matrix l / 8, and gets of
/// each matrix, or of its transpose, the columns 2 (l % 4) and the next of row l / 4.
template <bool kTransposed>
FOVEAL_DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// c [16, 8] += a [16, 16] b [16, 8]. Lane l has of c the columns 2 (l % 4) and the next, of the
/// rows l / 4 and 8 further on.
template <class Element>
FOVEAL_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FOVEAL_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    FOVEAL_MMA("f16");
  } else {
    FOVEAL_MMA("bf16");
  }
#undef FOVEAL_MMA
}

/// Adds the dot product of four signed bytes each.
FOVEAL_DEVICE int dot_bytes(uint32_t a, uint32_t b, int sum) {
  return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
}

/// Each hexadecimal digit of `picks` names one of the eight bytes, those of `low` first.
FOVEAL_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  return __byte_perm(low, high, picks);
}

/// (x - base) * scale + offset, for pairs of float16.
FOVEAL_DEVICE uint32_t scale_halves(uint32_t x, uint32_t base, uint32_t scale, uint32_t offset) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(x) : "r"(base));
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(scale), "r"(offset));
  return x;
}

FOVEAL_DEVICE float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

FOVEAL_DEVICE void sine_and_cosine(float turns, float& sine, float& cosine) {
  sincospif(2 * turns, &sine, &cosine);
}

template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
  launch_kernel(reinterpret_cast<const void*>(kernel), grid, &arguments);
}

}  // namespace foveal::cuda
