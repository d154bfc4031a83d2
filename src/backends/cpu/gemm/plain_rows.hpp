// Reading the rows of a stored matrix of a plain format.
#pragma once

#include "backends/cpu/simd/convert.hpp"
#include "core/format.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// The scale of the block that holds one weight, or 1 if there are none.
inline float float8_scale(const StoredMatrix& matrix, int64_t row, int64_t column) {
  if (matrix.scales == nullptr) return 1;
  const Row scales{const_cast<std::byte*>(matrix.scales_of(row)), matrix.scale_dtype,
                   size_of(matrix.scale_dtype)};
  return read_one(scales.from(column / kFloat8Block));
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
