// Reading the rows of a stored matrix of a plain format.
#pragma once

#include "backends/cpu/simd/convert.hpp"
#include "formats/stored_matrix.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// The scale of the block that holds one weight, or 1 if there are none.
inline float float8_scale(const StoredMatrix& matrix, int64_t row, int64_t column) {
  if (!matrix.scales) return 1;
  return read_one({const_cast<std::byte*>(matrix.entry(matrix.scales, row, column)),
                   matrix.scales.dtype, size_of(matrix.scales.dtype)});
}

/// kLanes weights of a row, with their scale.
inline Float read_weights(const StoredMatrix& matrix, int64_t row, int64_t column) {
  const Row weights{const_cast<std::byte*>(matrix.row(row)), dtype_of(matrix.format),
                    matrix.column_bytes};
  float values[kLanes];
  read_row(weights.from(column), kLanes, values);
  return load(values) * float8_scale(matrix, row, column);
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
