// Reads the blocks of GGUF, and the MXFP4 of safetensors, a row in each lane.
#pragma once

#include <algorithm>

#include "backends/cpu/gemm/block_layout.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class BlockReader {
 public:
  /// Lanes past the last row repeat it.
  BlockReader(const StoredMatrix& matrix, int64_t first_row) : matrix_(matrix) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(first_row + lane, matrix.rows - 1);
      rows_[lane] = matrix.row(row);
      if (matrix.scales != nullptr) scales_[lane] = matrix.scales_of(row);
    }
  }

  void read(int64_t index, LooseBlock& block) {
    start_ = index * (matrix_.scales != nullptr ? 16 : traits_of(matrix_.format).block_bytes);
    Words* codes = block.codes.data();
    using enum Format;
    switch (matrix_.format) {
      case kQ8_0:
        block.scale = half(0);
        read_plane(2, 8, 32, 32, codes);
        for (Words& step : std::span(codes, kUnitSteps)) step ^= 0x80808080;
        return;
      case kQ4_0:
      case kIq4Nl: block.scale = half(0); return read_plane(2, 4, 16, 32, codes);
      case kQ4_1:
        block.scale = half(0);
        block.offset = half(2);
        return read_plane(4, 4, 16, 32, codes);
      case kQ5_0: block.scale = half(0); return read_five_bits(2, codes);
      case kQ5_1:
        block.scale = half(0);
        block.offset = half(2);
        return read_five_bits(4, codes);
      case kQ2_K: return read_q2_k(block);
      case kQ3_K: return read_q3_k(block);
      case kQ4_K: read_six_bit_multiples(block); return read_plane(16, 4, 32, 256, codes);
      case kQ5_K:
        read_six_bit_multiples(block);
        read_plane(48, 4, 32, 256, codes);
        return read_plane(16, 1, 32, 256, codes, 4);
      case kQ6_K: return read_q6_k(block);
      case kIq4Xs: return read_iq4_xs(block);
      default:
        if (matrix_.scales != nullptr) return read_split_mxfp4(index, block);
        block.scale = word(0) & 0xff;
        return read_plane(1, 4, 16, 32, codes);
    }
  }

 private:
  static constexpr uint32_t kHalfSign = 0x8000;  // K formats subtract their offsets

  template <class T = uint32_t>
  Words word(int64_t place) const {
    return bit_cast<Words>(generate<kLanes>(
        [&](int lane) -> uint32_t { return load_whole<T>(rows_[lane] + start_ + place); }));
  }
  Words half(int64_t place) const { return word<uint16_t>(place); }
  static Int field(Words bits, int first, int width) {
    return bit_cast<Int>(bits >> first & ((1U << width) - 1));
  }

  /// `width` bits of `count` codes, from bit `first_bit` of each up. Each `run` of bytes holds that
  /// many codes in its lowest bits, then as many again in the next ones, and so on.
  void read_plane(int64_t place, int width, int run, int count, Words* codes,
                  int first_bit = 0) const {
    const uint32_t mask = kEachByte * ((1U << width) - 1);
    for (int byte = 0; byte < count * width / 8; byte += 4) {
      const Words bits = word(place + byte);
      Words* step = codes + (byte / run * run * 8 / width + byte % run) / 4;
      for (int shift = 0; shift < 8; shift += width, step += run / 4) {
        *step = (first_bit == 0 ? Words{} : *step) | (bits >> shift & mask) << first_bit;
      }
    }
  }

  /// A word of the fifth bits in their order, and then the nibbles.
  void read_five_bits(int64_t place, Words* codes) const {
    read_plane(place + 4, 4, 16, 32, codes);
    const Words fifth = word(place);
    for (int step = 0; step < kUnitSteps; ++step) {
      codes[step] |= ((fifth >> 4 * step & 15) * 0x00204081 & kEachByte) << 4;
    }
  }

  void read_q2_k(LooseBlock& block) const {
    for (int four = 0; four < 16; four += 4) {
      const Words bits = word(four);
      for (int index = 0; index < 4; ++index) {
        block.scale_multiples[four + index] = field(bits, 8 * index, 4);
        block.offset_multiples[four + index] = field(bits, 8 * index + 4, 4);
      }
    }
    read_plane(16, 2, 32, 256, block.codes.data());
    block.scale = half(80);
    block.offset = half(82) ^ kHalfSign;
  }

  void read_q3_k(LooseBlock& block) const {
    read_plane(32, 2, 32, 256, block.codes.data());
    read_plane(0, 1, 32, 256, block.codes.data(), 2);
    const std::array low{word(96), word(100)};
    const Words high = word(104);
    for (int group = 0; group < 16; ++group) {
      const int byte = 8 * (group % 4);
      block.scale_multiples[group] = field(low[group / 4 % 2], byte + group / 8 * 4, 4) +
                                     16 * field(high, byte + group / 4 * 2, 2) - 32;
    }
    block.scale = half(108);
  }

  /// The head of Q4_K and Q5_K.
  void read_six_bit_multiples(LooseBlock& block) const {
    block.scale = half(0);
    block.offset = half(2) ^ kHalfSign;
    const Words scales = word(4);
    const Words offsets = word(8);
    const Words nibbles = word(12);
    for (int group = 0; group < 4; ++group) {
      const int byte = 8 * group;
      block.scale_multiples[group] = field(scales, byte, 6);
      block.offset_multiples[group] = field(offsets, byte, 6);
      block.scale_multiples[group + 4] = field(nibbles, byte, 4) + 16 * field(scales, byte + 6, 2);
      block.offset_multiples[group + 4] =
          field(nibbles, byte + 4, 4) + 16 * field(offsets, byte + 6, 2);
    }
  }

  void read_q6_k(LooseBlock& block) const {
    read_plane(0, 4, 64, 256, block.codes.data());
    read_plane(128, 2, 32, 256, block.codes.data(), 4);
    for (int four = 0; four < 16; four += 4) {
      const Words bits = word(192 + four);
      for (int index = 0; index < 4; ++index) {
        block.scale_multiples[four + index] = signed_byte(bits, index);
      }
    }
    block.scale = half(208);
  }

  void read_iq4_xs(LooseBlock& block) const {
    block.scale = half(0);
    const Words high = half(2);
    const Words low = word(4);
    for (int group = 0; group < 8; ++group) {
      block.scale_multiples[group] = field(low, 4 * group, 4) + 16 * field(high, 2 * group, 2) - 32;
    }
    read_plane(8, 4, 16, 256, block.codes.data());
  }

  /// Here the nibbles are in the order of their weights.
  void read_split_mxfp4(int64_t index, LooseBlock& block) const {
    block.scale = bit_cast<Words>(
        generate<kLanes>([&](int lane) { return static_cast<uint32_t>(scales_[lane][index]); }));
    for (int step = 0; step < kUnitSteps; ++step) {
      const Words nibbles = half(2 * step);
      const Words pairs = (nibbles | nibbles << 8) & 0x00ff00ff;
      block.codes[step] = (pairs | pairs << 4) & 0x0f0f0f0f;
    }
  }

  const StoredMatrix& matrix_;
  std::array<const std::byte*, kLanes> rows_{}, scales_{};
  int64_t start_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
