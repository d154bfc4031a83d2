// Reads blocks from the separate tensors of quantized safetensors, a row in each lane.
#pragma once

#include <algorithm>

#include "backends/cpu/gemm/block_layout.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class FieldReader {
 public:
  /// Lanes past the last row repeat it.
  FieldReader(const StoredMatrix& matrix, int64_t first_row)
      : matrix_(matrix),
        traits_(traits_of(matrix.format)),
        codes_(matrix, matrix.codes, first_row),
        scales_(matrix, matrix.scales, first_row),
        offsets_(matrix, matrix.offsets, first_row),
        zero_points_(matrix, matrix.zero_points, first_row) {}

  void read(int64_t index, LooseBlock& block) const {
    const int64_t first = matrix_.first_column + index * traits_.block;
    for (int step = 0; step < traits_.block / 4; ++step) {
      block.codes[step] = read_step(first + 4 * step);
    }
    if (traits_.scale == FormatTraits::kPowerOfTwo) {
      block.scale = scales_.integers(first);
    } else if (traits_.scale == FormatTraits::kFloat8OfEachGroup) {
      for (int group = 0; group < traits_.block / traits_.group; ++group) {
        block.scale_multiples[group] =
            float8_multiple(scales_.integers(first + group * traits_.group));
      }
    } else {
      const Float scale = scales_.floats(first);
      Float zero = splat(static_cast<float>(matrix_.zero - traits_.zero));
      if (matrix_.zero_points) zero += to_float(zero_points_.integers(first));
      const Float offset = matrix_.offsets ? offsets_.floats(first) : Float{};
      block.scale = widen(to_float16(scale));
      block.offset = widen(to_float16(offset - scale * zero));
    }
  }

 private:
  class Lanes {
   public:
    Lanes(const StoredMatrix& matrix, const Field& field, int64_t first_row) : field_(field) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t row = matrix.stored_row(std::min(first_row + lane, matrix.rows - 1));
        const int64_t bit = field.bit_of(field.rows, row);
        rows_[lane] = field.bytes.data() + bit / 8;
        shifts_[lane] = bit % 8;
      }
    }

    /// The bits of a T from each column's entry on.
    template <class T>
    Words bits(int64_t column) const {
      const int64_t bit = field_.bit_of(field_.columns, column);
      const auto loaded = bit_cast<Words>(generate<kLanes>(
          [&](int lane) -> uint32_t { return load_whole<T>(rows_[lane] + (bit >> 3)); }));
      return loaded >> (shifts_ + static_cast<uint32_t>(bit & 7));
    }
    /// Signed ones have 128 added.
    Words integers(int64_t column) const {
      return (bits<uint8_t>(column) & ((1U << field_.bits) - 1)) ^ (bias() & 0xff);
    }
    Float floats(int64_t column) const {
      if (field_.dtype == DType::kFloat32) return bit_cast<Float>(bits<uint32_t>(column));
      const Words halves = bits<uint16_t>(column);
      if (field_.dtype == DType::kBfloat16) return bit_cast<Float>(halves << 16);
      return from_float16(__builtin_convertvector(halves, Halves));
    }
    uint32_t bias() const { return field_.dtype == DType::kInt8 ? 128 * kEachByte : 0; }

   private:
    const Field& field_;
    std::array<const std::byte*, kLanes> rows_{};
    Words shifts_{};
  };

  Words read_step(int64_t column) const {
    if (matrix_.order || matrix_.codes.columns.packing == 0) {
      Words codes{};
      for (int input = 0; input < 4; ++input) {
        const int64_t own = column + input;
        codes |= codes_.integers(matrix_.order ? (*matrix_.order)[own] : own) << 8 * input;
      }
      return codes;
    }
    if (traits_.bits == 8) return codes_.bits<uint32_t>(column) ^ codes_.bias();
    const Words nibbles = codes_.bits<uint16_t>(column);
    const Words pairs = (nibbles | nibbles << 8) & 0x00ff00ff;
    return (pairs | pairs << 4) & 0x0f0f0f0f;
  }

  const StoredMatrix& matrix_;
  const FormatTraits& traits_;
  Lanes codes_, scales_, offsets_, zero_points_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
