#pragma once

#include "formats/stored_matrix.hpp"

namespace foveal::test {

/// Any bytes as a matrix. A format that GGUF lacks has a row's codes, scales and offsets in turn.
inline StoredMatrix matrix_of(Format format, int64_t rows, int64_t columns,
                              std::span<const std::byte> bytes) {
  const FormatTraits& traits = traits_of(format);
  const int64_t row_bytes = std::ssize(bytes) / rows;
  StoredMatrix matrix{format, rows, columns, bytes.data(), row_bytes, traits.block_bytes};
  if (format < Format::kInt4G64) return matrix;
  const auto halves = [&](int64_t first) {
    return Field{bytes.subspan(first), DType::kFloat16, 16, {row_bytes}, {2, traits.block}};
  };
  matrix.codes = {bytes, DType::kUint8, traits.bits, {row_bytes}, {4, 1, traits.bits == 4 ? 3 : 2}};
  matrix.scales = halves(columns * traits.bits / 8);
  matrix.offsets = halves(row_bytes - 2 * columns / traits.block);
  return matrix;
}

}  // namespace foveal::test
