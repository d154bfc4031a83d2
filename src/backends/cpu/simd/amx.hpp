// Intel's AMX: eight registers of up to 16 rows of 64 bytes, and sums += left . right on them. The
// right is 16 steps of a strip, so operands lie just as they do for the dot instruction.
//
// This is assembly because GCC's intrinsics do not say that they touch memory.
#pragma once

#include "backends/cpu/simd/matrix.hpp"
#include "backends/cpu/simd/types.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE::amx {

inline constexpr int kRows = 16;
inline constexpr int kSteps = 16;

struct alignas(64) Shapes {
  void set(int index, int64_t row_count, int64_t bytes = 64) {
    rows[index] = static_cast<uint8_t>(row_count);
    row_bytes[index] = static_cast<uint16_t>(bytes);
  }

  uint8_t palette[16] = {1};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

/// Takes about 100 ns, and zeroes every register.
FOVEAL_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }

FOVEAL_INLINE bool is_configured(const Shapes& shapes) {
  Shapes current;
  asm volatile("sttilecfg %0" : "=m"(current));
  return std::memcmp(&current, &shapes, sizeof(Shapes)) == 0;
}

/// Spares the system from saving the registers.
FOVEAL_INLINE void release() { asm volatile("tilerelease"); }

template <int kRegister>
FOVEAL_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kRegister));
}

template <int kRegister, class T>
FOVEAL_INLINE void load(Matrix<T> rows) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2"
               :
               : "r"(rows.data), "r"(rows.stride * sizeof(T)), "i"(kRegister)
               : "memory");
}

/// Keeps the rows from displacing others in the first-level cache.
template <int kRegister, class T>
FOVEAL_INLINE void stream(Matrix<T> rows) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2"
               :
               : "r"(rows.data), "r"(rows.stride * sizeof(T)), "i"(kRegister)
               : "memory");
}

template <int kRegister, class T>
FOVEAL_INLINE void store(Matrix<T> rows) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)"
               :
               : "r"(rows.data), "r"(rows.stride * sizeof(T)), "i"(kRegister)
               : "memory");
}

enum class Product { kBfloat16, kSigned, kSignedByUnsigned, kUnsignedBySigned };

template <Product kProduct, int kSums, int kLeft, int kRight>
FOVEAL_INLINE void dot() {
#define FOVEAL_DOT(name) \
  asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight))
  if constexpr (kProduct == Product::kBfloat16) FOVEAL_DOT("tdpbf16ps");
  if constexpr (kProduct == Product::kSigned) FOVEAL_DOT("tdpbssd");
  if constexpr (kProduct == Product::kSignedByUnsigned) FOVEAL_DOT("tdpbsud");
  if constexpr (kProduct == Product::kUnsignedBySigned) FOVEAL_DOT("tdpbusd");
#undef FOVEAL_DOT
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE::amx
