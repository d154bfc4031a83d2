// Takes the place of src/backends/cuda/ptx.cuh, so that the same kernels run on the host.
//
// It is strict where a device is: shared memory begins as NaN, an asynchronous copy spoils its
// destination at once and arrives only when it is waited for, and alignment is checked.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <numbers>
#include <type_traits>

#include "fragments.hpp"
#include "streams.hpp"
#include "threads.hpp"

#define FOVEAL_DEVICE inline
#define FOVEAL_KERNEL
#define FOVEAL_KERNEL_FOR(blocks)
#define FOVEAL_ARGUMENTS const

namespace foveal::cuda {

inline void copy_async(void* shared, const void* global, bool present) {
  start_copy(shared, global, 16, present);
}

template <int kBytes>
void copy_few_async(void* shared, const void* global, bool present) {
  start_copy(shared, global, kBytes, present);
}

template <int kPending>
void wait_for_copies() {
  finish_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&words)[4], const void* row) {
  load_fragments(words, row, kTransposed);
}

template <class Element>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply_fragments(c, a, {b0, b1}, std::is_same_v<Element, __half>);
}

inline int dot_bytes(uint32_t a, uint32_t b, int sum) {
  for (int bit = 0; bit < 32; bit += 8)
    sum += static_cast<int8_t>(a >> bit) * static_cast<int8_t>(b >> bit);
  return sum;
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t all = uint64_t{high} << 32 | low;
  uint32_t picked = 0;
  for (int byte = 0; byte < 4; ++byte)
    picked |= static_cast<uint32_t>(all >> 8 * (picks >> 4 * byte & 7) & 0xff) << 8 * byte;
  return picked;
}

inline uint32_t scale_halves(uint32_t x, uint32_t base, uint32_t scale, uint32_t offset) {
  uint32_t pair = 0;
  for (int bit = 0; bit < 32; bit += 16) {
    const auto own = [&](uint32_t word) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> bit)));
    };
    const double difference = __half2float(__float2half_rn(own(x) - own(base)));
    pair |= uint32_t{__half_as_ushort(__double2half(difference * own(scale) + own(offset)))} << bit;
  }
  return pair;
}

inline float power_of_two(float x) { return x < -126 ? 0 : std::exp2(x); }

inline void sine_and_cosine(float turns, float& sine, float& cosine) {
  sine = static_cast<float>(std::sin(2 * std::numbers::pi * turns));
  cosine = static_cast<float>(std::cos(2 * std::numbers::pi * turns));
}

template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, const Arguments& arguments) {
  submit([=] { run_grid(grid, [&] { kernel(arguments); }); });
}

}  // namespace foveal::cuda
