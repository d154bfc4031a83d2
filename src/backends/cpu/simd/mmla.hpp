// Arm's SMMLA and BFMMLA multiply two rows by two columns over two steps: twice the work of a dot
// instruction. They want the two steps of a column side by side, so strips are zipped for them.
#pragma once

#include "backends/cpu/simd/dot.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

#ifdef FOVEAL_MMLA
inline constexpr bool kMmla = true;
#else
inline constexpr bool kMmla = false;
#endif

/// Where a column's step lies in a strip, zipped if the target has MMLA. It counts 32-bit words.
constexpr int64_t word_in_strip(int64_t step, int64_t column) {
  return kMmla ? (step - step % 2) * kLanes + 2 * column + step % 2 : step * kLanes + column;
}

template <class Vector>
FOVEAL_INLINE void zip_steps(Vector& even, Vector& odd) {
  const Vector low = shuffle<Zip<0, 1>>(even, odd);
  odd = shuffle<Zip<1, 1>>(even, odd);
  even = low;
}

/// Sum is Int for bytes, or Float for bfloat16. An odd last row is paired with itself.
template <class Sum, int kRows, int kStrips>
class MmlaAccumulator;

#ifdef FOVEAL_MMLA
template <class Sum, int kRows, int kStrips>
class MmlaAccumulator {
 public:
  FOVEAL_INLINE MmlaAccumulator() {
    for_each_sum<kPairs, 2 * kStrips>([&](auto pair, auto half)
                                          FOVEAL_INLINED { sums_[pair()][half()] = Sum{}; });
  }

  /// left(row) points at two steps, and right(strip, 0 or 1) gives half of their zipped columns.
  template <class Left, class Right>
  FOVEAL_INLINE void add(const Left& left, const Right& right) {
    using Doubles = uint64_t __attribute__((vector_size(sizeof(Words))));
    const auto rows = generate<kPairs>([&](int pair) FOVEAL_INLINED {
      return bit_cast<Words>(
          Doubles{load_whole<uint64_t>(left(2 * pair)),
                  load_whole<uint64_t>(left(std::min(2 * pair + 1, kRows - 1)))});
    });
    for_each_sum<2 * kStrips, kPairs>([&](auto half, auto pair) FOVEAL_INLINED {
      Sum& sum = sums_[pair()][half()];
      sum = mmla(sum, rows[pair()], right(half() / 2, half() % 2));
    });
  }

  /// Calls visit(row, strip, sum), with constants.
  template <class Visitor>
  FOVEAL_INLINE void for_each(const Visitor& visit) const {
    for_each_sum<kRows, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
      const auto& pair = sums_[row() / 2];
      visit(row, strip, shuffle<Zip<row() % 2, 2>>(pair[2 * strip()], pair[2 * strip() + 1]));
    });
  }

 private:
  static constexpr int kPairs = (kRows + 1) / 2;

  Sum sums_[kPairs][2 * kStrips];  // each is [2 rows][2 columns]
};
#endif

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
