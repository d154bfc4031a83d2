// Reads GGUF's blocks of the formats with a code for each weight.
#pragma once

#include "backends/cpu/gemm/block_layout.hpp"
#include "backends/cpu/gemm/stored_blocks.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class BlockReader : StoredBlocks {
 public:
  using StoredBlocks::StoredBlocks;

  void read(int64_t index, LooseBlock& block) {
    go_to(index);
    Words* codes = block.codes.data();
    using enum Format;
    switch (format_) {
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
      case kNvfp4: return read_nvfp4(block);
      case kQ1_0:
        block.scale = half(0);
        for (int step = 0; step < 32; ++step) {
          codes[step] = spread_bits(word<uint8_t>(2 + step / 2) >> step % 2 * 4);
        }
        return;
      case kQ2_0:
        block.scale = half(0);
        for (int step = 0; step < 16; ++step) {
          const Words bits = word<uint8_t>(2 + step);
          codes[step] = (bits | bits << 6 | bits << 12 | bits << 18) & 3 * kEachByte;
        }
        return;
      case kTq2_0: block.scale = half(64); return read_plane(0, 2, 32, 256, codes);
      default: block.scale = word(0) & 0xff; return read_plane(1, 4, 16, 32, codes);
    }
  }

 private:
  static constexpr uint32_t kHalfSign = 0x8000;  // K formats subtract their offsets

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
      codes[step] |= spread_bits(fifth >> 4 * step) << 4;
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

  void read_nvfp4(LooseBlock& block) const {
    const Words scales = word(0);
    for (int group = 0; group < 4; ++group) {
      block.scale_multiples[group] = float8_multiple(scales >> 8 * group & 0xff);
    }
    read_plane(4, 4, 8, 64, block.codes.data());
  }
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
