// Between float32 vectors and every storage type. Addresses need no alignment.
#pragma once

#include <type_traits>

#include "backends/cpu/simd/narrow_float.hpp"
#include "backends/cpu/simd/primitives.hpp"
#include "core/tensor.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// kLanes values of type T, as bits.
template <class T>
using Stored =
    std::conditional_t<sizeof(T) == 4, Words, std::conditional_t<sizeof(T) == 2, Halves, Bytes>>;

template <class T>
inline constexpr int64_t kSize = sizeof(T);

template <class T>
FOVEAL_INLINE Float decode(Stored<T> bits) {
  if constexpr (std::is_same_v<T, float>) {
    return bit_cast<Float>(bits);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(bits);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    return bit_cast<Float>(widen(bits) << 16);
  } else if constexpr (std::is_same_v<T, Float8E5M2>) {
    return from_float16(widen(bits) << 8);
  } else if constexpr (std::is_same_v<T, Float8E4M3>) {
    // As a float16 that is 256 times too small. Only NaN's magnitude carries into bit 14.
    const Halves shifted = widen(bits) << 7;
    const Halves magnitude = shifted & 0x3f80;
    const Halves sign = (shifted & 0x4000) << 1;
    return from_float16(sign | magnitude | ((magnitude + 0x80) & 0x4000)) * 256;
  } else {
    static_assert(std::is_same_v<T, bool>);
    return widen(widen(bits)) != 0 ? splat(1) : Float{};
  }
}

/// Rounds to nearest even. Float8 saturates.
template <class T>
FOVEAL_INLINE Stored<T> encode(Float value) {
  const auto bits = bit_cast<Words>(value);
  if constexpr (std::is_same_v<T, float>) {
    return bits;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return to_float16(value);
  } else if constexpr (std::is_same_v<T, Bfloat16>) {
    const Words rounded = (bits & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc0 : round_off<16>(bits);
    return __builtin_convertvector(rounded, Halves);
  } else if constexpr (std::is_same_v<T, Float8E5M2>) {
    return __builtin_convertvector(narrow_float<5, 2>(value, 57344), Bytes);
  } else {
    return __builtin_convertvector(narrow_float<4, 3>(value, 448), Bytes);
  }
}

template <class T = float>
FOVEAL_INLINE Float load(const void* source) {
  return decode<T>(load_whole<Stored<T>>(source));
}
/// At most `count` values, and zeros after them.
template <class T = float>
FOVEAL_INLINE Float load(const void* source, int64_t count) {
  return decode<T>(load_prefix<Stored<T>>(source, count * kSize<T>));
}

template <class T = float>
FOVEAL_INLINE void store(void* destination, Float value) {
  const Stored<T> bits = encode<T>(value);
  std::memcpy(destination, &bits, sizeof(bits));
}
template <class T = float>
FOVEAL_INLINE void store(void* destination, Float value, int64_t count) {
  store_prefix(destination, encode<T>(value), count * kSize<T>);
}

/// Calls visit(index) for each whole vector of `size` values, and visit(index, count) for the rest.
template <class Visitor>
FOVEAL_INLINE void for_each_vector(int64_t size, const Visitor& visit) {
  int64_t index = 0;
  for (; index + kLanes <= size; index += kLanes) visit(index);
  if (index < size) visit(index, size - index);
}

/// Fills `values` up to a whole number of vectors, with zeros after the first `count`.
template <class T>
void read_row(Row row, int64_t count, float* values) {
  int64_t index = 0;
  if (row.stride == kSize<T>) {
    for (; index + kLanes <= count; index += kLanes) {
      store(values + index, load<T>(row.data + index * kSize<T>));
    }
    if (index < count) store(values + index, load<T>(row.data + index * kSize<T>, count - index));
    return;
  }
  for (; index < count; index += kLanes) {
    std::byte gathered[sizeof(Stored<T>)] = {};
    for (int lane = 0; lane < kLanes && index + lane < count; ++lane) {
      std::memcpy(gathered + lane * sizeof(T), row.from(index + lane).data, sizeof(T));
    }
    store(values + index, load<T>(gathered));
  }
}

inline void read_row(Row row, int64_t count, float* values) {
  if (row.dtype == DType::kBool) return read_row<bool>(row, count, values);
  with_storage(row.dtype, [&]<class T>(T) { read_row<T>(row, count, values); });
}

inline float read_one(Row row) {
  float values[kLanes];
  read_row(row, 1, values);
  return values[0];
}

/// Stores values * factor. Reads `values` up to a whole number of vectors.
inline void write_row(const float* values, float factor, int64_t count, Row row) {
  with_storage(row.dtype, [&]<class T>(T) {
    for (int64_t index = 0; index < count; index += kLanes) {
      const Float value = load(values + index) * factor;
      if (!row.contiguous()) {
        const Stored<T> bits = encode<T>(value);
        for (int lane = 0; lane < kLanes && index + lane < count; ++lane) {
          const auto element = bits[lane];
          std::memcpy(row.from(index + lane).data, &element, sizeof(T));
        }
      } else if (index + kLanes <= count) {
        store<T>(row.data + index * kSize<T>, value);
      } else {
        store<T>(row.data + index * kSize<T>, value, count - index);
      }
    }
  });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
