// Decodes weights of any format. A strip is four outputs; a piece is 16 inputs, which share a
// scale; a step is four inputs. Branches are on the format, so a warp takes them together, and
// they vanish for one that is Known.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/model/kernels.hpp"

namespace foveal::cuda {

using Piece = float[4][16];

FOVEAL_DEVICE float half_at(uint32_t word, int half) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> 16 * half)));
}

FOVEAL_DEVICE uint32_t byte_at(uint32_t word, int byte) { return word >> 8 * byte & 0xff; }

/// Less `zero`. It goes into the low bits of 2^23, since a conversion has a quarter of the speed.
FOVEAL_DEVICE float byte_as_float(uint32_t word, int byte, float zero) {
  return from_bits(0x4b000000 | byte_at(word, byte)) - (0x1p23F + zero);
}

FOVEAL_DEVICE void load_vector(const uint32_t* from, uint32_t (&words)[4]) {
  const uint4 vector = *reinterpret_cast<const uint4*>(from);
  memcpy(words, &vector, sizeof(vector));
}

template <int kBits>
FOVEAL_DEVICE void read_plain(const Matrix& matrix, int strip, int piece, Piece& weights) {
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    const uint32_t* row = matrix.codes + (int64_t{4} * strip + output) * matrix.units * kBits;
    float scale = 1;
    if constexpr (kBits == 8) {
      scale = from_bits(matrix.headers[4 * (strip * matrix.blocks + piece / 8) + output]);
    }
#pragma unroll
    for (int vector = 0; vector < kBits / 8; ++vector) {
      uint32_t words[4];
      load_vector(row + piece * kBits / 2 + 4 * vector, words);
#pragma unroll
      for (int index = 0; index < 128 / kBits; ++index) {
        const uint32_t bits = words[index * kBits / 32] >> index * kBits % 32;
        weights[output][vector * 128 / kBits + index] =
            kBits == 32  ? from_bits(bits)
            : kBits == 8 ? scale * from_float8(bits, matrix.format == Format::kFloat8E4M3)
            : matrix.format == Format::kFloat16 ? half_at(bits, 0)
                                                : from_bits(bits << 16);
      }
    }
  }
}

/// Adds kWidth bits of each code, from kFirstBit on, to codes [step][output], a byte for each
/// input.
template <int kFirstBit, int kWidth>
FOVEAL_DEVICE void read_plane(const uint32_t* unit, int half, uint32_t (&codes)[4][4]) {
  const uint32_t* first = unit + 4 * (kFirstBit + half * kWidth / 2);
  const int shift = half * 4 * kWidth % 8;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32_t words[4];
    load_vector(first + 4 * (step * kWidth / 8), words);
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const uint32_t bits = words[output] >> (shift + step * kWidth % 8);
      codes[step][output] |= (bits & 0x01010101U * ((1U << kWidth) - 1)) << kFirstBit;
    }
  }
}

FOVEAL_DEVICE const uint32_t* header_of(const Matrix& matrix, int strip, uint32_t piece) {
  const int64_t block = int64_t{strip} * matrix.blocks + piece / matrix.block_pieces;
  return matrix.headers + block * matrix.header_words;
}

/// weight = scale * level + offset
struct Affine {
  FOVEAL_DEVICE Affine(const Matrix& matrix, int strip, uint32_t piece, int output) {
    const uint32_t* header = header_of(matrix, strip, piece);
    if (matrix.format == Format::kNvfp4) {
      scale = 128 * half_at(byte_at(header[piece % 4], output) << 7, 0);
      return;
    }
    if (matrix.format == Format::kMxfp4) {  // halved, since the levels are doubled
      const uint32_t exponent = byte_at(*header, output);
      scale = exponent > 1 ? from_bits((exponent - 1) << 23) : 0;
      return;
    }
    scale = half_at(header[output / 2], output % 2);
    if (matrix.offsets) offset = half_at(header[2 + output / 2], output % 2);
    if (matrix.groups == 1) return;
    header += (matrix.offsets ? 4 : 2) + piece % 16 * matrix.groups / 16;
    const uint32_t multiple = byte_at(*header, output);
    if (matrix.format == Format::kQ2_K) {
      scale *= static_cast<float>(multiple & 15);
      offset *= static_cast<float>(multiple >> 4);
    } else if (matrix.offsets) {
      scale *= static_cast<float>(multiple);
      offset *= static_cast<float>(byte_at(header[matrix.groups], output));
    } else {
      scale *= static_cast<float>(multiple) - 128;
    }
  }

  float scale;
  float offset = 0;
};

/// What the table has for each of four codes.
FOVEAL_DEVICE uint32_t look_up(const Matrix& matrix, uint32_t codes) {
  uint32_t levels = 0;
#pragma unroll
  for (int input = 0; input < 4; ++input) {
    const uint32_t code = byte_at(codes, input);
    const uint64_t eight = code < 8 ? matrix.low_levels : matrix.high_levels;
    levels |= static_cast<uint32_t>(eight >> 8 * (code % 8) & 0xff) << 8 * input;
  }
  return levels;
}

FOVEAL_DEVICE const uint32_t* codes_of(const Matrix& matrix, int strip, int unit) {
  return matrix.codes + (int64_t{strip} * matrix.units + unit) * matrix.bits * 4;
}

/// Into zeros, for one of a unit's two pieces. Those of 8 bits are signed.
FOVEAL_DEVICE void read_codes(const Matrix& matrix, const uint32_t* unit, int half,
                              uint32_t (&codes)[4][4]) {
  if (matrix.bits == 8) read_plane<0, 8>(unit, half, codes);
  if (matrix.bits / 4 == 1) read_plane<0, 4>(unit, half, codes);
  if (matrix.bits / 2 == 1) read_plane<0, 2>(unit, half, codes);
  if (matrix.bits == 1) read_plane<0, 1>(unit, half, codes);
  if (matrix.bits == 6) read_plane<4, 2>(unit, half, codes);
  if (matrix.bits == 5) read_plane<4, 1>(unit, half, codes);
  if (matrix.bits == 3) read_plane<2, 1>(unit, half, codes);
}

FOVEAL_DEVICE void read_blocks(const Matrix& matrix, int strip, int piece, Piece& weights) {
  uint32_t codes[4][4] = {};
  read_codes(matrix, codes_of(matrix, strip, piece / 2), piece % 2, codes);
  const bool tabled = matrix.low_levels != 0;
  const auto zero = static_cast<float>(tabled ? 128 : matrix.zero);
  const uint32_t signs = matrix.bits == 8 ? 0x80808080 : 0;
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    const Affine affine(matrix, strip, piece, output);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t own = codes[step][output];
      const uint32_t levels = tabled ? look_up(matrix, own) : own ^ signs;
#pragma unroll
      for (int input = 0; input < 4; ++input) {
        weights[output][4 * step + input] =
            affine.scale * byte_as_float(levels, input, zero) + affine.offset;
      }
    }
  }
}

/// See backends/cpu/gemm/grid_layout.hpp.
FOVEAL_DEVICE void read_grid(const Matrix& matrix, int strip, int piece, Piece& weights) {
  const int unit = piece / 2 % 8;
  const int half = piece % 2;
  const bool own_signs = matrix.grid_signs < foveal::Grid::kOfPoints;
  const int index_vectors = matrix.bits - (own_signs ? 1 : 0);
  const int hidden = matrix.grid_signs == foveal::Grid::kOfSevenWeights ? 1 : 0;
  const int unit_groups = matrix.groups / 8;
  const int group = unit_groups == 2 ? half : 0;
  const uint32_t* header = header_of(matrix, strip, piece);
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    const uint32_t* low = codes_of(matrix, strip, piece / 2) + output;
    const uint32_t* high = header + 2 + output;
    const uint32_t* multiples = high + 4 * matrix.high_bits * index_vectors;
    uint32_t signs = own_signs ? low[4 * index_vectors] : 0;
    uint32_t multiple = 0;
    if (hidden == 1) {
      multiple = signs ^ signs << 16;
      multiple ^= multiple << 8;
      multiple = (multiple ^ multiple << 4) >> 28;
      signs ^= multiple << 28;
    }
    if (unit_groups > 0 && group >= hidden)
      multiple = multiples[4 * (group - hidden)] >> 4 * unit & 15;
    if (matrix.grid_signs == foveal::Grid::kOfPoints) {
      signs = (multiples[4 * unit_groups] >> 4 * unit & 15) * 0x11111111;
    } else if (matrix.grid_signs == foveal::Grid::kOfGroups) {
      signs = multiple > 7 ? ~0U : 0;
      multiple &= 7;
    }
    const float scale = half_at(header[output / 2], output % 2) *
                        (matrix.grid_step * static_cast<float>(2 * multiple + 1));

    const int vector = index_vectors == 2 ? half : 0;
    uint32_t highs = 0;
    for (int bit = 0; bit < matrix.high_bits; ++bit) {
      highs |= (high[4 * (bit * index_vectors + vector)] >> unit & 0x01010101) << bit;
    }
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int octet = 2 * half + step / 2;
      const int byte = index_vectors == 2 ? step : octet;
      const uint32_t point =
          matrix.grid[byte_at(low[4 * vector], byte) | byte_at(highs, byte) << 8];
      const uint32_t codes = (index_vectors == 2 ? point : point >> step % 2 * 4) & 0x07070707;
      const uint32_t levels =
          look_up(matrix, codes | (signs >> (step % 2 * 4 + octet) & 0x01010101) << 3);
#pragma unroll
      for (int input = 0; input < 4; ++input) {
        weights[output][4 * step + input] = scale * byte_as_float(levels, input, 128);
      }
    }
  }
}

FOVEAL_DEVICE void read_piece(const Matrix& matrix, int strip, int piece, Piece& weights) {
  if (matrix.grid != nullptr) return read_grid(matrix, strip, piece, weights);
  if (matrix.format >= Format::kQ8_0) return read_blocks(matrix, strip, piece, weights);
  if (matrix.bits == 16) return read_plain<16>(matrix, strip, piece, weights);
  if (matrix.bits == 32) return read_plain<32>(matrix, strip, piece, weights);
  read_plain<8>(matrix, strip, piece, weights);
}

/// A 16-bit format, or a block format with no table, as the compiler can fold it into a kernel.
template <Format kFormat>
struct Known {
  static constexpr int kBits = is_plain(kFormat) ? 16 : traits_of(kFormat).bits;
  static constexpr int kZero = traits_of(kFormat).zero;
  static constexpr int kBlock = traits_of(kFormat).block;
  static constexpr int kGroups = is_plain(kFormat) ? 1 : kBlock / traits_of(kFormat).group;
  static constexpr int kOffsets = traits_of(kFormat).offsets ? 1 : 0;
  static constexpr int kUnitGroups = kGroups == 16 ? 2 : 1;

  FOVEAL_DEVICE static Matrix fold(Matrix matrix) {
    matrix.format = kFormat;
    matrix.grid = nullptr;
    matrix.bits = kBits;
    matrix.block_pieces = kBlock / 16;
    matrix.groups = kGroups;
    matrix.offsets = kOffsets;
    matrix.header_words = (1 + kOffsets) * (2 + (kGroups > 1 ? kGroups : 0));
    return matrix;
  }
};

/// Calls visit(Known) if it is one of the block formats that most files have, and gives whether.
template <class Visit>
bool visit_common_format(const GemmArguments& given, const Visit& visit) {
  switch (given.mixed ? Format::kFloat32 : given.matrix.format) {
    case Format::kQ8_0: visit(Known<Format::kQ8_0>()); return true;
    case Format::kQ4_0: visit(Known<Format::kQ4_0>()); return true;
    case Format::kQ4_K: visit(Known<Format::kQ4_K>()); return true;
    case Format::kQ5_K: visit(Known<Format::kQ5_K>()); return true;
    case Format::kQ6_K: visit(Known<Format::kQ6_K>()); return true;
    default: return false;
  }
}

}  // namespace foveal::cuda
