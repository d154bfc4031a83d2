// The micro-kernel of the block formats: one unit of some rows, times that of some strips.
#pragma once

#include "backends/cpu/gemm/activations.hpp"
#include "backends/cpu/simd/mmla.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// A PackedUnit, widened, and perhaps zipped for MMLA.
template <UnitKind kUnitKind, bool kZip = false>
struct WideUnit {
  static constexpr UnitKind kKind = kUnitKind;
  static constexpr bool kZipped = kZip;

  FOVEAL_INLINE Words levels(int step) const { return steps[step]; }
  FOVEAL_INLINE Float scale(int group) const { return factors[group]; }
  FOVEAL_INLINE Float offset(int group) const { return factors[kKind.groups + group]; }

  template <class Packed>
  FOVEAL_INLINE void assign(Packed packed) {
    FOVEAL_UNROLL
    for (int step = 0; step < kUnitSteps; ++step) {
      steps[step] = add_to_bytes(packed.levels(step), kKind.bias - Packed::kKind.bias);
    }
    if constexpr (kZipped) {
      unroll<kUnitSteps / 2>(
          [&](auto pair) FOVEAL_INLINED { zip_steps(steps[2 * pair()], steps[2 * pair() + 1]); });
    }
    FOVEAL_UNROLL
    for (int group = 0; group < kKind.groups; ++group) {
      factors[group] = packed.scale(group);
      if constexpr (kKind.offsets) factors[kKind.groups + group] = packed.offset(group);
    }
  }

  Words steps[kUnitSteps];
  Float factors[kKind.offsets ? 2 * kKind.groups : kKind.groups];
};
template <class Packed>
using Widened = WideUnit<Packed::kKind>;
/// For matrix instructions, which multiply signed bytes and cancel no bias.
template <class Packed, bool kZip = false>
using SignedUnit = WideUnit<UnitKind{Packed::kKind.groups, Packed::kKind.offsets, 0, 0}, kZip>;

/// The integer dots of one group of a unit: of the rows of `packed`, with each strip.
template <int kRows, int kStrips, int kGroup, class Unit>
FOVEAL_INLINE auto group_dots(const QuantizedRow* packed, int64_t unit, const Unit* strips) {
  constexpr UnitKind kKind = Unit::kKind;
  constexpr int kSteps = kUnitSteps / kKind.groups;
  const auto left = [&](int row, int step) { return &packed[row].levels[unit][4 * step]; };
  if constexpr (Unit::kZipped) {
    static_assert(kKind.bias == 0);
    MmlaAccumulator<Int, kRows, kStrips> dots;
    unroll<kSteps / 2>([&](auto pair) FOVEAL_INLINED {
      const int step = kGroup * kSteps + 2 * pair();
      dots.add([&](int row) { return left(row, step); },
               [&](int strip, int half) { return strips[strip].levels(step + half); });
    });
    return dots;
  } else {
    const auto factor = [&](int row, int step) { return splat_word(left(row, step)); };
    const auto levels = [&](int step) FOVEAL_INLINED {
      return generate<kStrips>([&](int strip)
                                   FOVEAL_INLINED { return strips[strip].levels(step); });
    };
    ByteAccumulator<kRows, kStrips> dots([&](int row) FOVEAL_INLINED {
      if constexpr (kKind.bias == 0) return Int{};
      return start_of<kKind.groups>(packed[row], unit, kGroup) >>
             std::countr_zero<unsigned>(128 / std::max(kKind.bias, 1));
    });
    constexpr int kAtOnce = std::max(kKind.pair_steps, 1);
    unroll<kSteps / kAtOnce>([&](auto index) FOVEAL_INLINED {
      const int step = kGroup * kSteps + index() * kAtOnce;
      if constexpr (kKind.pair_steps > 0) {
        dots.template add_in_pairs<kAtOnce>(step, factor, levels);
      } else {
        dots.add([&](int row) { return factor(row, step); }, levels(step));
      }
    });
    return dots;
  }
}

/// sums[row][strip] += one unit of kRows rows of `packed`, times that of each strip.
template <int kRows, int kStrips, class Unit>
FOVEAL_INLINE void add_unit(Float (*sums)[kStrips], const QuantizedRow* packed, int64_t unit,
                            const Unit* strips) {
  unroll<Unit::kKind.groups>([&](auto group) FOVEAL_INLINED {
    group_dots<kRows, kStrips, group()>(packed, unit, strips)
        .for_each([&](auto row, auto strip, Int dot) FOVEAL_INLINED {
          add_scaled(sums[row()][strip()], to_float(dot), packed[row()], unit, strips[strip()],
                     group());
        });
  });
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
