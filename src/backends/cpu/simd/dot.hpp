// The target's dot instruction, and the vector micro-kernel under attention and GEMM.
//
// An operand is a vector whose lanes each hold kPack elements, which one instruction multiplies and
// sums. The right-hand matrix of a product is cut into strips of kLanes columns. A strip is one
// operand per step of kPack along the depth, so that lane i only ever adds to column i.
#pragma once

#include <array>
#include <type_traits>

#include "backends/cpu/simd/convert.hpp"
#include "backends/cpu/simd/shuffle.hpp"
#include "core/arithmetic.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

using Operand = Float;

#ifdef FOVEAL_BFLOAT16_DOT
using Element = Bfloat16;
FOVEAL_INLINE Float dot(Float sum, Operand a, Operand b) { return dot_bfloat16(sum, a, b); }
FOVEAL_INLINE Operand to_operand(const std::array<Float, 2>& values) {
  return pack_bfloat16(values[0], values[1]);
}
/// Two rows of 2 * kLanes columns, as one step of two strips.
FOVEAL_INLINE std::array<Operand, 2> interleave(const std::array<Operand, 2>& rows) {
  using Elements = uint16_t __attribute__((vector_size(sizeof(Operand))));
  constexpr int kCount = 2 * kLanes;
  const auto a = bit_cast<Elements>(rows[0]);
  const auto b = bit_cast<Elements>(rows[1]);
  return {bit_cast<Operand>(shuffle<Zip<0, 1, kCount, kCount>>(a, b)),
          bit_cast<Operand>(shuffle<Zip<1, 1, kCount, kCount>>(a, b))};
}
#else
using Element = float;
FOVEAL_INLINE Float dot(Float sum, Operand a, Operand b) { return fma(a, b, sum); }
FOVEAL_INLINE Operand to_operand(const std::array<Float, 1>& values) { return values[0]; }
FOVEAL_INLINE std::array<Operand, 1> interleave(const std::array<Operand, 1>& rows) { return rows; }
#endif

inline constexpr int kPack = 4 / sizeof(Element);
inline constexpr int kOperandElements = kLanes * kPack;

/// The rows and the steps that the target's products take at once.
#ifdef FOVEAL_MATRIX_UNIT
inline constexpr int kGroupRows = 32;
inline constexpr int kBlockSteps = 16;
#else
inline constexpr int kGroupRows = kTileRows;
inline constexpr int kBlockSteps = 1;
#endif
inline constexpr bool kMatrixUnit = kBlockSteps > 1;

/// Group `index` of `count`. A matrix unit's are full but for the last, since reshaping it is slow.
constexpr Range row_group(Range rows, int64_t index, int64_t count) {
  if (!kMatrixUnit) return rows.part(index, count);
  return Range{0, kGroupRows}.shift(rows.begin + index * kGroupRows).intersect(rows);
}

/// std::array{make(0), ..., make(kCount - 1)}, unrolled.
template <int kCount, class Make>
FOVEAL_INLINE auto generate(Make&& make) {
  std::array<decltype(make(0)), kCount> values;
  FOVEAL_UNROLL
  for (int index = 0; index < kCount; ++index) values[index] = make(index);
  return values;
}

/// kOperandElements consecutive values of type T or, given a count, that many and then zeros.
template <class T, class... Count>
FOVEAL_INLINE Operand load_operand(const void* source, Count... count) {
  if constexpr (std::is_same_v<T, Element>) {
    if constexpr (sizeof...(count) == 0)
      return load_whole<Operand>(source);
    else
      return load_prefix<Operand>(source, count * kSize<T>...);
  } else {
    std::array<Float, kPack> values;
    FOVEAL_UNROLL
    for (int part = 0; part < kPack; ++part) {
      values[part] = load<T>(static_cast<const std::byte*>(source) + part * sizeof(Stored<T>),
                             (count - part * kLanes)...);
    }
    return to_operand(values);
  }
}

/// Bfloat16 widens in one step rather than two if even and odd values go to separate vectors.
template <class T>
inline constexpr bool kUnzips = std::is_same_v<T, Bfloat16> && kPack == 1;

FOVEAL_INLINE std::array<Float, 2> widen_even_and_odd(Words pairs) {
  return {bit_cast<Float>(pairs << 16), bit_cast<Float>(pairs & 0xffff0000)};
}

/// What one load of consecutive values gives: an operand or, if T unzips, the even and the odd.
template <class T, class... Count>
FOVEAL_INLINE auto load_operands(const void* source, Count... count) {
  if constexpr (!kUnzips<T>) {
    return std::array{load_operand<T>(source, count...)};
  } else if constexpr (sizeof...(count) == 0) {
    return widen_even_and_odd(load_whole<Words>(source));
  } else {
    return widen_even_and_odd(load_prefix<Words>(source, count * kSize<T>...));
  }
}
template <class T>
inline constexpr int kLoadOperands = kUnzips<T> ? 2 : 1;
template <class T>
inline constexpr int kLoadElements = kLoadOperands<T> * kOperandElements;

/// Rounds `count` values of type T to elements, and pads them with zeros to whole operands.
template <class T>
void to_elements(const void* values, int64_t count, Element* elements) {
  for (int64_t index = 0; index < count; index += kOperandElements) {
    const std::byte* source = static_cast<const std::byte*>(values) + index * kSize<T>;
    store(elements + index, load_operand<T>(source, count - index));
  }
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/// Calls visit(Constant<0>), and so on. Arrays that only constants index stay in registers.
template <int kCount, class Visitor>
FOVEAL_INLINE void unroll(const Visitor& visit) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) FOVEAL_INLINED {
    (visit(Constant<kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>());
}

/// Calls visit(row, strip), with constants, for each sum of a tile.
template <int kRows, int kStrips, class Visitor>
FOVEAL_INLINE void for_each_sum(const Visitor& visit) {
  unroll<kRows * kStrips>([&]<int kIndex>(Constant<kIndex>) FOVEAL_INLINED {
    visit(Constant<kIndex / kStrips>{}, Constant<kIndex % kStrips>{});
  });
}

template <int kRows, int kStrips>
using Sums = std::array<std::array<Float, kStrips>, kRows>;

/// Sums that stay in registers. GCC may leave an array in memory, and store it at every step, if
/// a loop indexes it, even a loop that it unrolls.
template <int kRows, int kStrips>
class Accumulator {
 public:
  FOVEAL_INLINE Accumulator() {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip)
                                     FOVEAL_INLINED { sums_[row()][strip()] = Float{}; });
  }

  /// sums[row][strip] += left(row) . right[strip]
  template <class Left>
  FOVEAL_INLINE void add(const Left& left, const std::array<Operand, kStrips>& right) {
    Operand factor;
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
      if constexpr (strip() == 0) factor = kStrips > 1 ? in_register(left(row())) : left(row());
      sums_[row()][strip()] = dot(sums_[row()][strip()], factor, right[strip()]);
    });
  }

  FOVEAL_INLINE Sums<kRows, kStrips> sums() const {
    Sums<kRows, kStrips> copy;
    for_each_sum<kRows, kStrips>(
        [&](auto row, auto strip) FOVEAL_INLINED { copy[row()][strip()] = sums_[row()][strip()]; });
    return copy;
  }

 private:
  Float sums_[kRows][kStrips];
};

/// kRows rows of `left`, `stride` elements apart, times kStrips strips, over `steps` steps.
/// load_step(step) gives that step of every strip.
template <int kRows, int kStrips, class LoadStep>
FOVEAL_INLINE Sums<kRows, kStrips> multiply(const Element* left, int64_t stride, int64_t steps,
                                            LoadStep&& load_step) {
  Accumulator<kRows, kStrips> total;
  int64_t step = 0;
  do {
    total.add([&](int row) { return splat(load_whole<float>(left + row * stride + step * kPack)); },
              load_step(step));
  } while (++step < steps);
  return total.sums();
}

/// Writes, or adds, a tile of sums to rows that are `stride` floats apart.
template <size_t kRows, size_t kStrips>
FOVEAL_INLINE void store_sums(const std::array<std::array<Float, kStrips>, kRows>& sums, float* out,
                              int64_t stride, bool add) {
  FOVEAL_UNROLL
  for (size_t row = 0; row < kRows; ++row) {
    FOVEAL_UNROLL
    for (size_t strip = 0; strip < kStrips; ++strip) {
      float* place = out + row * stride + strip * kLanes;
      store(place, add ? load(place) + sums[row][strip] : sums[row][strip]);
    }
  }
}

/// Calls visit(Constant<min(value, kMost)>), for a value of at least 1.
template <int kMost, class Visitor>
FOVEAL_INLINE void with_constant(int64_t value, Visitor&& visit) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, visit);
  }
  visit(Constant<kMost>{});
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
