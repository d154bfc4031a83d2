// How a strip holds a block of a format with a grid, with one output in each lane:
//
//   scale          float16
//   high bits      for each bit of an index past 8, a vector for each vector of a unit's low bytes:
//                  bit u of a byte belongs to unit u
//   multiples      four bits each; a group's sign is the fourth
//   point signs    bit 4u + p is for point p of unit u
//   units          the low bytes of the indices, then any signs of weights
//
// Bit p of each half byte of a unit's signs is for the weight that has that place in octet p. Where
// their parity is even, the top four also hold the unit's first multiple, by exclusive or.
#pragma once

#include "backends/cpu/gemm/block_layout.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline constexpr int kGridBlock = 256;
inline constexpr int kGridUnits = kGridBlock / kUnit;
inline constexpr uint32_t kEachNibble = 0x11111111;

/// A block between a checkpoint and a strip.
struct LooseGridBlock {
  Words scale{};  // as bits
  std::array<Words, 16> multiples{};
  std::array<Words, 64> indices{};
  std::array<Words, 32> signs{};  // of an octet: a bit for each weight, or one for all
};

struct GridLayout : FormatTraits {
  constexpr explicit GridLayout(Format format)
      : FormatTraits(traits_of(format)),
        index_vectors(8 / grid.weights),
        high_bits(grid.index_bits() - 8),
        groups(std::max(kUnit / group, 1)),
        hidden_multiples(grid.signs == Grid::kOfSevenWeights ? 1 : 0),
        own_multiples(group == block ? 0 : groups - hidden_multiples),
        multiples_at(kHighBitsAt + high_bits * index_vectors * kVector),
        point_signs_at(multiples_at + own_multiples * kVector),
        codes_at(point_signs_at + (grid.signs == Grid::kOfPoints ? kVector : 0)),
        bytes(codes_at + kGridUnits * bits * kVector) {}

  static constexpr int kVector = sizeof(Words);
  static constexpr int kHighBitsAt = 2 * kLanes;

  int index_vectors, high_bits;
  int groups, hidden_multiples, own_multiples;  // of a unit
  int multiples_at, point_signs_at, codes_at, bytes;
};

/// The exclusive or of a word's half bytes.
FOVEAL_INLINE Words fold_nibbles(Words bits) {
  bits ^= bits << 16;
  bits ^= bits << 8;
  return (bits ^ bits << 4) >> 28;
}

inline void write_block(const GridLayout& layout, const LooseGridBlock& block, std::byte* out) {
  std::memset(out, 0, layout.bytes);
  store_halves(out, block.scale);
  const auto add = [&](int place, int vector, Words bits) {
    std::byte* at = out + place + vector * GridLayout::kVector;
    store(at, bit_cast<Float>(load_whole<Words>(at) ^ bits));
  };
  for (int unit = 0; unit < kGridUnits; ++unit) {
    for (int point = 0; point < 4 * layout.index_vectors; ++point) {
      const Words index = block.indices[4 * layout.index_vectors * unit + point];
      const int byte = 8 * (point % 4);
      add(layout.codes_at, unit * layout.bits + point / 4, (index & 0xff) << byte);
      for (int bit = 0; bit < layout.high_bits; ++bit) {
        add(GridLayout::kHighBitsAt, bit * layout.index_vectors + point / 4,
            (index >> (8 + bit) & 1) << (byte + unit));
      }
    }
    const Words* multiples = &block.multiples[unit * layout.groups];
    for (int own = 0; own < layout.own_multiples; ++own) {
      add(layout.multiples_at, own, multiples[layout.hidden_multiples + own] << 4 * unit);
    }
    const int signs = unit * layout.bits + layout.index_vectors;
    if (layout.hidden_multiples > 0) add(layout.codes_at, signs, multiples[0] << 28);
    for (int octet = 0; octet < 4; ++octet) {
      const Words bits = block.signs[4 * unit + octet];
      if (layout.grid.signs == Grid::kOfPoints) {
        add(layout.point_signs_at, 0, bits << (4 * unit + octet));
      } else if (layout.grid.signs != Grid::kOfGroups) {
        add(layout.codes_at, signs, (spread_bits(bits) | spread_bits(bits >> 4) << 4) << octet);
      }
    }
  }
}

/// One unit of a strip, with its points looked up.
template <Format kFormat>
class GridUnit {
 public:
  static constexpr GridLayout kLayout{kFormat};
  static constexpr UnitKind kKind = kind_of(kLayout);
  static constexpr bool kZipped = false;

  /// Reads the units of a strip in order, from the start of a block.
  class Reader {
   public:
    FOVEAL_INLINE GridUnit read(const std::byte* strip, uint64_t number) {
      const std::byte* block = strip + number / kGridUnits * kLayout.bytes;
      const auto unit = static_cast<int>(number % kGridUnits);
      // A whole block's at once: loads that closely follow these stores would wait for them.
      if (kLayout.high_bits > 0 && unit == 0) join_indices(block);
      GridUnit found;
      found.read_signs_and_scales(block, unit);
      unroll<4 * kLayout.index_vectors>([&](auto point) FOVEAL_INLINED {
        found.points_[point()] = gather([&](int lane) FOVEAL_INLINED {
          return kLayout.grid.points + index_of(block, unit, point(), lane);
        });
      });
      return found;
    }

   private:
    FOVEAL_INLINE size_t index_of(const std::byte* block, int64_t unit, int point, int lane) const {
      if constexpr (kLayout.high_bits > 0) {
        return indices_[unit][point / 4][point % 2][2 * lane + point / 2 % 2];
      } else {
        const std::byte* low = block + kLayout.codes_at + unit * kLayout.bits * kSize<Words>;
        return load_whole<uint8_t>(low + point / 4 * kSize<Words> + 4 * lane + point % 4);
      }
    }

    [[gnu::noinline]] void join_indices(const std::byte* block) {
      FOVEAL_UNROLL
      for (int index = 0; index < kGridUnits * kLayout.index_vectors; ++index) {
        const int unit = index % kGridUnits;
        const int vector = index / kGridUnits;
        Words high{};
        FOVEAL_UNROLL
        for (int bit = 0; bit < kLayout.high_bits; ++bit) {
          const Words plane =
              vector_at(block + GridLayout::kHighBitsAt, bit * kLayout.index_vectors + vector);
          high |= (unit > bit ? plane >> (unit - bit) : plane << (bit - unit)) & kEachByte << bit;
        }
        const Words low = vector_at(block + kLayout.codes_at, unit * kLayout.bits + vector);
        constexpr uint32_t kEven = 0x00ff00ff;
        store(indices_[unit][vector][0], bit_cast<Float>((low & kEven) | (high & kEven) << 8));
        store(indices_[unit][vector][1], bit_cast<Float>((low >> 8 & kEven) | (high & ~kEven)));
      }
    }

    alignas(Words) uint16_t indices_[kGridUnits][kLayout.index_vectors][2][2 * kLanes];
  };

  FOVEAL_INLINE Float scale(int group) const { return scales_[group]; }
  FOVEAL_INLINE Float offset(int /*group*/) const { return Float{}; }

  FOVEAL_INLINE Words levels(int step) const {
    const Words signs = signs_ << (3 - step / 2);
    if constexpr (kLayout.grid.weights == 4) {
      return look_up(kLevels.data(), points_[step] | (signs >> step % 2 * 4 & 8 * kEachByte));
    } else {
      const Words codes = points_[step / 2] | (signs & 8 * kEachNibble);
      return look_up(kLevels.data(), codes >> step % 2 * 4 & 15 * kEachByte);
    }
  }

 private:
  static constexpr std::array<int8_t, 16> kLevels = biased_levels(kLayout, kKind.bias);
  static constexpr Grid::Signs kSigns = kLayout.grid.signs;

  FOVEAL_INLINE static Words vector_at(const std::byte* place, int64_t index) {
    return load_whole<Words>(place + index * kSize<Words>);
  }

  FOVEAL_INLINE void read_signs_and_scales(const std::byte* block, int unit) {
    std::array<Words, kLayout.groups> multiples{};
    for (int own = 0; own < kLayout.own_multiples; ++own) {
      multiples[kLayout.hidden_multiples + own] =
          vector_at(block + kLayout.multiples_at, own) >> 4 * unit & 15;
    }
    if constexpr (kSigns == Grid::kOfGroups) {
      signs_ = bit_cast<Words>(bit_cast<Int>(multiples[0]) > 7);
      multiples[0] &= 7;
    } else if constexpr (kSigns == Grid::kOfPoints) {
      signs_ = (vector_at(block + kLayout.point_signs_at, 0) >> 4 * unit & 15) * kEachNibble;
    } else {
      signs_ = vector_at(block + kLayout.codes_at, unit * kLayout.bits + kLayout.index_vectors);
    }
    if constexpr (kSigns == Grid::kOfSevenWeights) {
      multiples[0] = fold_nibbles(signs_);
      signs_ ^= multiples[0] << 28;
    }
    const Float scale = load<Float16>(block);
    for (int group = 0; group < kLayout.groups; ++group) {
      constexpr float kStep = kLayout.grid.step;
      scales_[group] = kLayout.group == kGridBlock ? scale
                                                   : scale * fma(to_float(multiples[group]),
                                                                 splat(2 * kStep), splat(kStep));
    }
  }

  Words points_[4 * kLayout.index_vectors];
  Words signs_;
  Float scales_[kLayout.groups];
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
