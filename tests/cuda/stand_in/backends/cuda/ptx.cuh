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
#define FOVEAL_ARGUMENTS const

namespace foveal::cuda {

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
