// Vector types of the target being compiled. The compiler supplies their plain arithmetic.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "backends/cpu/target.hpp"

#define FOVEAL_INLINED __attribute__((always_inline))  // of a lambda
#define FOVEAL_INLINE [[gnu::always_inline]] inline
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kLanes = FOVEAL_LANES;

using Float = float __attribute__((vector_size(4 * kLanes)));
using Int = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));
using Quads = int8_t __attribute__((vector_size(4 * kLanes)));  // four bytes in each lane
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));

using std::bit_cast;

template <class Vector>
FOVEAL_INLINE Vector load_whole(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof(vector));
  return vector;
}

/// Stops GCC from loading a value again for each instruction that uses it, and from reordering a
/// chain of integer sums into one that needs more registers.
template <class Vector>
FOVEAL_INLINE Vector in_register(Vector value) {
#if defined(__x86_64__) && !defined(__clang__)
  asm("" : "+v"(value));
#endif
  return value;
}

/// Makes the compiler read its parts with loads, which are cheaper than moves out of a register.
template <class Value>
FOVEAL_INLINE void keep_in_memory(Value& value) {
  asm("" : "+m"(value));
}

FOVEAL_INLINE Float splat(float value) {
  return bit_cast<Float>(Words{} + bit_cast<uint32_t>(value));
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
