// The activations of a GEMM with quantized weights: 8-bit integers, with a scale for each unit.
#pragma once

#include "backends/cpu/gemm/block_layout.hpp"
#include "backends/cpu/gemm/kernels.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int64_t kChunkUnits = 16;
inline constexpr int kChunkStrips = 2;  // few, since a tile holds both integer and float sums

/// A chunk of one row of activations. The rows of a chunk lie together.
struct QuantizedRow {
  int8_t levels[kChunkUnits][kUnit];
  float scale[kChunkUnits];
  int32_t start[kChunkUnits];  // -128 times the sum of the levels, which cancels the weights' bias
  int32_t first_half_start[kChunkUnits];
  float sum[kChunkUnits];  // of the rounded activations, which the weights' offsets multiply
};

inline QuantizedRow* activations_of(PackedActivations packed, int64_t chunk, int64_t row) {
  return reinterpret_cast<QuantizedRow*>(packed.data) + chunk * packed.rows + row;
}

/// QuantizedRow::start, for one of the groups of a unit.
template <int kGroups>
FOVEAL_INLINE Int start_of(const QuantizedRow& packed, int64_t unit, int group) {
  const Int whole = Int{} + packed.start[unit];
  if constexpr (kGroups == 1) return whole;
  const Int first = Int{} + packed.first_half_start[unit];
  return group == 0 ? first : whole - first;
}

/// Adds what the integer dot of a group stands for. Every kernel does so here, for the same bits.
template <class Unit>
FOVEAL_INLINE void add_scaled(Float& sum, Float dot, const QuantizedRow& packed, int64_t unit,
                              const Unit& weights, int group) {
  constexpr UnitKind kKind = Unit::kKind;
  const float scale = packed.scale[unit];
  sum = fma(dot, weights.scale(group) * scale, sum);
  if constexpr (kKind.offsets) {
    const Float total =
        kKind.groups == 1 ? splat(packed.sum[unit])
                          : to_float(start_of<kKind.groups>(packed, unit, group)) * (scale / -128);
    sum = fma(weights.offset(group), total, sum);
  }
}

inline int64_t input_row_bytes(int64_t inputs) {
  return ceil_div(inputs, kChunkUnits * kUnit) * kSize<QuantizedRow>;
}

/// Lane i of the result combines the lanes of vectors[i].
template <class Combine>
FOVEAL_INLINE Float combine_each(std::array<Float, kLanes> vectors, Combine combine) {
  unroll<std::countr_zero<unsigned>(kLanes)>([&](auto round) FOVEAL_INLINED {
    constexpr int kPairs = kLanes >> (round() + 1);
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const auto [even, odd] = unzip(vectors[2 * pair], vectors[2 * pair + 1]);
      vectors[pair] = combine(even, odd);
    }
  });
  return vectors[0];
}

/// kLanes units at a time, so that their maxima and sums share shuffles.
inline void prepare(const float* x, int64_t inputs, PackedActivations packed, int64_t row) {
  constexpr int kVectors = kUnit / kLanes;
  for (int64_t first = 0; first < inputs / kUnit; first += kLanes) {
    QuantizedRow& out = *activations_of(packed, first / kChunkUnits, row);
    const int64_t place = first % kChunkUnits;
    const auto part = [&](int unit, int vector) {
      return load(x + std::min((first + unit) * kUnit, inputs - kUnit) + vector * kLanes);
    };
    const auto sizes = generate<kLanes>([&](int unit) {
      Float largest = abs(part(unit, 0));
      for (int vector = 1; vector < kVectors; ++vector) {
        largest = max(largest, abs(part(unit, vector)));
      }
      return largest;
    });
    const Float largest = combine_each(sizes, [](Float a, Float b) { return max(a, b); });
    float factors[kLanes];
    store(factors, stretch(largest, 127));

    std::array<std::array<Float, kLanes>, 2> halves{};
    for (int unit = 0; unit < kLanes; ++unit) {
      FOVEAL_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const Float levels = part(unit, vector) * factors[unit];
        store_bytes(&out.levels[place + unit][vector * kLanes], to_nearest_int(levels));
        halves[2 * vector / kVectors][unit] += nearest(levels);
      }
    }
    const auto add = [](Float a, Float b) { return a + b; };
    const Float first_half = combine_each(halves[0], add);
    const Float whole = first_half + combine_each(halves[1], add);
    const Float scale = largest / 127 + whole * 0;  // NaN if any activation is not finite
    store(out.scale + place, scale);
    store(out.start + place, bit_cast<Float>(to_nearest_int(whole * -128)));
    store(out.first_half_start + place, bit_cast<Float>(to_nearest_int(first_half * -128)));
    store(out.sum + place, whole * scale);
  }
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
