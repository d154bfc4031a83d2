// How a strip holds a block of a format with no grid, with one output in each lane:
//
//   scale, offset           float16, the byte of a power of two, or none
//   multiples of those      a byte each for every group, if there are several; Q2_K's share one
//   codes                   for every 32 inputs, a plane of low bits and one of any others
//
// A plane of n bits is n vectors. Each holds 8 / n steps of four inputs, from its low bits up.
#pragma once

#include <algorithm>

#include "backends/cpu/simd/bytes.hpp"
#include "formats/stored_matrix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Inputs that share the scale of their activations, and their steps.
inline constexpr int kUnit = 32;
inline constexpr int kUnitSteps = kUnit / 4;

/// A block between a checkpoint or the quantizer, and a strip.
struct LooseBlock {
  Words scale{}, offset{};  // as bits
  std::array<Int, 16> scale_multiples{}, offset_multiples{};
  std::array<Words, 64> codes;  // of a step, one in each byte
};

struct BlockLayout : FormatTraits {
  constexpr explicit BlockLayout(Format format)
      : FormatTraits(traits_of(format)),
        shared_multiples(format == Format::kQ2_K),
        groups(block / group),
        low_bits(static_cast<int>(std::bit_floor<unsigned>(bits))),
        offset_at(scale == kFloat16      ? 2 * kLanes
                  : scale == kPowerOfTwo ? kLanes
                                         : 0),
        scale_multiples_at(offset_at + (offsets ? 2 * kLanes : 0)),
        offset_multiples_at(scale_multiples_at + (groups > 1 ? groups * kLanes : 0)),
        codes_at(offset_multiples_at +
                 (groups > 1 && offsets && !shared_multiples ? groups * kLanes : 0)),
        bytes(codes_at + block / kUnit * bits * int{sizeof(Words)}) {}

  bool shared_multiples;
  int groups;
  int low_bits;
  int offset_at, scale_multiples_at, offset_multiples_at, codes_at, bytes;
};

inline void store_halves(std::byte* place, Words bits) {
  const auto halves = __builtin_convertvector(bits, Halves);
  std::memcpy(place, &halves, sizeof(halves));
}

/// Bits 0 to 3, each in a byte.
FOVEAL_INLINE Words spread_bits(Words bits) { return (bits & 15) * 0x00204081 & kEachByte; }

/// As llama.cpp reads NVFP4's scales: with no sign, and NaN as 0.
inline Int float8_multiple(Words bits) {
  return bit_cast<Int>(bits == 0x7f ? Words{} : bits & 0x7f);
}

inline void write_block(const BlockLayout& layout, const LooseBlock& block, std::byte* out) {
  if (layout.scale == FormatTraits::kPowerOfTwo) store_bytes(out, bit_cast<Int>(block.scale));
  if (layout.scale == FormatTraits::kFloat16) store_halves(out, block.scale);
  const bool signed_multiples = layout.scale == FormatTraits::kFloat16 && !layout.offsets;
  if (layout.offsets) store_halves(out + layout.offset_at, block.offset);
  for (int group = 0; layout.groups > 1 && group < layout.groups; ++group) {
    const Int scale = block.scale_multiples[group];
    const Int offset = block.offset_multiples[group];
    store_bytes(
        out + layout.scale_multiples_at + group * kLanes,
        layout.shared_multiples ? scale | offset << 4 : scale + (signed_multiples ? 128 : 0));
    if (layout.offsets && !layout.shared_multiples) {
      store_bytes(out + layout.offset_multiples_at + group * kLanes, offset);
    }
  }

  out += layout.codes_at;
  const auto write_plane = [&](const Words* steps, int first_bit, int width) {
    for (int vector = 0; vector < width; ++vector, out += sizeof(Words)) {
      Words bits{};
      for (int bit = 0; bit < 8; bit += width) {
        bits |= (*steps++ >> first_bit & kEachByte * ((1U << width) - 1)) << bit;
      }
      store(out, bit_cast<Float>(width == 8 ? add_to_bytes(bits, kByteBias - 128) : bits));
    }
  };
  for (int step = 0; step < layout.block / 4; step += kUnitSteps) {
    write_plane(&block.codes[step], 0, layout.low_bits);
    write_plane(&block.codes[step], layout.low_bits, layout.bits - layout.low_bits);
  }
}

/// What the arithmetic on a unit depends on. Formats that agree in it share their kernels.
struct UnitKind {
  int groups;
  bool offsets;
  int bias;        // added to every level
  int pair_steps;  // see steps_in_pairs()
};

constexpr UnitKind kind_of(const FormatTraits& format) {
  int zero = format.zero;  // a power of two, so that a shift gives what cancels it
  int largest = (1 << format.bits) - 1;
  if (!format.table.empty()) {
    zero = static_cast<int>(std::bit_ceil<unsigned>(-std::ranges::min(format.table)));
    largest = zero + std::ranges::max(format.table);
  }
  const int group = std::min(format.group, kUnit);
  const int pair_steps = std::min(steps_in_pairs(largest), group / 4);
  const bool unsigned_levels = pair_steps > 0 || (format.offsets && format.bits < 8);
  return {kUnit / group, format.offsets, unsigned_levels ? zero : kByteBias, pair_steps};
}

constexpr std::array<int8_t, 16> biased_levels(const FormatTraits& format, int bias) {
  std::array<int8_t, 16> biased{};
  std::ranges::transform(format.table, biased.begin(),
                         [&](int level) { return static_cast<int8_t>(level + bias); });
  return biased;
}

/// Unit `unit` of the block at `data`.
template <Format kFormat>
struct PackedUnit {
  static constexpr BlockLayout kLayout{kFormat};
  static constexpr UnitKind kKind = kind_of(kLayout);
  static constexpr bool kZipped = false;

  const std::byte* data;
  int64_t unit;

  struct Reader {
    FOVEAL_INLINE PackedUnit read(const std::byte* strip, uint64_t unit) const {
      constexpr int kUnits = kLayout.block / kUnit;
      return {strip + unit / kUnits * kLayout.bytes, static_cast<int64_t>(unit % kUnits)};
    }
  };

  FOVEAL_INLINE Float scale(int group) const {
    if constexpr (kLayout.scale == FormatTraits::kFloat8OfEachGroup) {
      const Bytes bytes = load_whole<Bytes>(data + (unit * kKind.groups + group) * kLanes);
      return from_float16(widen(bytes) << 7) * 128;
    } else if constexpr (kLayout.scale == FormatTraits::kPowerOfTwo) {
      // The two smallest would be subnormal, and count as 0.
      const Words exponent = load_bytes(data);
      return exponent > 1 ? bit_cast<Float>((exponent - 1) << 23) : Float{};
    } else if constexpr (kLayout.groups == 1) {
      return load<Float16>(data);
    } else {
      const Words bits = multiples(kLayout.scale_multiples_at, group);
      return load<Float16>(data) * to_float(kLayout.shared_multiples ? bits & 15
                                            : kKind.offsets          ? bits
                                                                     : bits - 128);
    }
  }

  FOVEAL_INLINE Float offset(int group) const {
    const Float own = load<Float16>(data + kLayout.offset_at);
    if constexpr (kLayout.groups == 1) return own;
    return own * to_float(kLayout.shared_multiples
                              ? multiples(kLayout.scale_multiples_at, group) >> 4
                              : multiples(kLayout.offset_multiples_at, group));
  }

  /// What the codes of a step stand for, plus the bias.
  FOVEAL_INLINE Words levels(int step) const {
    constexpr int kHighBits = kLayout.bits - kLayout.low_bits;
    Words codes = plane<0, kLayout.low_bits>(step);
    if constexpr (kHighBits > 0) codes |= plane<kLayout.low_bits, kHighBits>(step);
    if constexpr (kLayout.bits == 8) return codes;
    if constexpr (!kLayout.table.empty()) return look_up(kLevels.data(), codes);
    return add_to_bytes(codes, kKind.bias - kLayout.zero);
  }

 private:
  static constexpr std::array<int8_t, 16> kLevels = biased_levels(kLayout, kKind.bias);

  FOVEAL_INLINE Words multiples(int place, int group) const {
    return load_bytes(data + place + (unit * kKind.groups + group) * kLanes);
  }

  template <int kFirstBit, int kWidth>
  FOVEAL_INLINE Words plane(int step) const {
    const int64_t vector = unit * kLayout.bits + kFirstBit + step * kWidth / 8;
    const auto bits = load_whole<Words>(data + kLayout.codes_at + vector * kSize<Words>);
    const int shift = step * kWidth % 8 - kFirstBit;
    constexpr uint32_t kMask = kEachByte * ((1U << kWidth) - 1) << kFirstBit;
    return (shift >= 0 ? bits >> shift : bits << -shift) & kMask;
  }
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
