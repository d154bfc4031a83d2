// Reads GGUF's blocks of the formats with a grid.
#pragma once

#include "backends/cpu/gemm/grid_layout.hpp"
#include "backends/cpu/gemm/stored_blocks.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class GridReader : StoredBlocks {
 public:
  using StoredBlocks::StoredBlocks;

  void read(int64_t index, LooseGridBlock& block) {
    go_to(index);
    block.scale = half(0);
    using enum Format;
    switch (format_) {
      case kTq1_0: return read_tq1_0(block);
      case kIq1S: return read_iq1_s(block);
      case kIq1M: return read_iq1_m(block);
      case kIq2Xxs:
        for (int unit = 0; unit < kGridUnits; ++unit) {
          read_fields(2 + 8 * unit, 8, 4, &block.indices[4 * unit]);
          read_signs_and_multiple(6 + 8 * unit, unit, block);
        }
        return;
      case kIq2Xs:
        read_fields(2, 16, 32, block.indices.data());
        for (int octet = 0; octet < 32; ++octet) {
          block.signs[octet] = with_parity(block.indices[octet] >> 9);
          block.indices[octet] &= 511;
        }
        return read_fields(66, 4, 16, block.multiples.data());
      case kIq2S:
        read_indices(2, 66, 2, 32, block);
        read_fields(34, 8, 32, block.signs.data());
        return read_fields(74, 4, 16, block.multiples.data());
      case kIq3Xxs:
        read_fields(2, 8, 64, block.indices.data());
        for (int unit = 0; unit < kGridUnits; ++unit) {
          read_signs_and_multiple(66 + 4 * unit, unit, block);
        }
        return;
      default:
        read_indices(2, 66, 1, 64, block);
        read_fields(74, 8, 32, block.signs.data());
        return read_fields(106, 4, 8, block.multiples.data());
    }
  }

 private:
  /// Numbers of `width` bits, one after another in whole words.
  void read_fields(int64_t place, int width, int count, Words* out) const {
    for (int byte = 0; byte < count * width / 8; byte += 4) {
      const Words bits = word(place + byte);
      for (int shift = 0; shift < 32; shift += width) *out++ = bits >> shift & ((1U << width) - 1);
    }
  }

  /// Their low bytes, and `width` more bits of each from elsewhere.
  void read_indices(int64_t low, int64_t high, int width, int count, LooseGridBlock& block) const {
    std::array<Words, 64> more;
    read_fields(low, 8, count, block.indices.data());
    read_fields(high, width, count, more.data());
    for (int point = 0; point < count; ++point) block.indices[point] |= more[point] << 8;
  }

  static Words with_parity(Words seven) {
    Words odd = seven ^ seven >> 4;
    odd ^= odd >> 2;
    return seven | ((odd ^ odd >> 1) & 1) << 7;
  }

  void read_signs_and_multiple(int64_t place, int unit, LooseGridBlock& block) const {
    const Words bits = word(place);
    for (int octet = 0; octet < 4; ++octet) {
      block.signs[4 * unit + octet] = with_parity(bits >> 7 * octet & 127);
    }
    block.multiples[unit] = bits >> 28;
  }

  void read_iq1_s(LooseGridBlock& block) const {
    read_fields(2, 8, 32, block.indices.data());
    for (int unit = 0; unit < kGridUnits; ++unit) {
      const Words bits = half(34 + 2 * unit);
      for (int point = 0; point < 4; ++point) {
        block.indices[4 * unit + point] |= (bits >> 3 * point & 7) << 8;
      }
      block.multiples[unit] = bits >> 12;
    }
  }

  void read_iq1_m(LooseGridBlock& block) const {
    read_indices(0, 32, 4, 32, block);
    for (int point = 0; point < 32; ++point) {
      block.signs[point] = block.indices[point] >> 11;
      block.indices[point] &= 2047;
    }
    block.scale = Words{};
    for (int part = 0; part < 4; ++part) {  // each has a quarter of the scale's bits
      const Words bits = half(48 + 2 * part);
      block.scale |= bits >> 12 << 4 * part;
      for (int group = 0; group < 4; ++group) {
        block.multiples[4 * part + group] = bits >> 3 * group & 7;
      }
    }
  }

  /// A byte is a fraction of five ternary digits, for weights that are a run apart. Eight digits in
  /// a row take the same room, as a number of 12 bits and a sign.
  void read_tq1_0(LooseGridBlock& block) const {
    std::array<Words, kGridBlock> digits;
    int first = 0;
    for (const int run : {32, 16, 4}) {
      for (int byte = 0; byte < run; ++byte) {
        Words fraction = word<uint8_t>(first + byte);
        for (int weight = 5 * first + byte; weight < std::min(5 * (first + run), kGridBlock);
             weight += run) {
          digits[weight] = 3 * fraction >> 8;
          fraction = 3 * fraction & 0xff;
        }
      }
      first += run;
    }
    for (int octet = 0; octet < 32; ++octet) {
      Int number{};
      for (int weight = 7; weight >= 0; --weight) {
        number = 3 * number + bit_cast<Int>(digits[8 * octet + weight]) - 1;
      }
      block.indices[octet] = bit_cast<Words>(number < 0 ? -number : number);
      block.signs[octet] = bit_cast<Words>(number) >> 31;
    }
    block.scale = half(52);
  }
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
