// Where a checkpoint keeps the weights of a matrix.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/arithmetic.hpp"
#include "formats/format.hpp"

namespace foveal {

/// A tensor with an entry for each tile of a matrix: its codes, scales, offsets or zero points.
struct Field {
  struct Axis {
    int64_t stride = 0;        // bytes from word to word
    int64_t tile = 1;          // weights that share an entry
    int packing = 0;           // a word has 2^packing entries, from its low bits up
    bool interleaved = false;  // as AWQ's: the even entries, then the odd
  };

  explicit operator bool() const { return !bytes.empty(); }
  /// An entry begins at the sum of these for its row and its column.
  int64_t bit_of(const Axis& axis, int64_t weight) const {
    const int64_t entry = axis.tile == 1 ? weight : weight / axis.tile;
    const int64_t place = entry & ((1 << axis.packing) - 1);
    const int64_t slot = axis.interleaved ? place / 2 + (place % 2 << axis.packing) / 2 : place;
    return 8 * (entry >> axis.packing) * axis.stride + slot * bits;
  }

  std::span<const std::byte> bytes;
  DType dtype = DType::kUint8;  // which stands for unsigned integers of any size
  int bits = 8;
  Axis rows, columns;
  std::shared_ptr<const void> memory;  // of the bytes, unless they are the file's
};

struct LowRank;

/// Some rows of a matrix [outputs, inputs], in host memory.
struct StoredMatrix {
  Format format = Format::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;  // plain weights, or GGUF's blocks
  int64_t row_bytes = 0;
  int64_t column_bytes = 0;  // of a weight or block; a plain format may lie transposed

  // Safetensors keep the parts of a quantized weight apart. It is
  // factor * (scale * (code - zero point - zero) + offset).
  Field codes, scales, offsets, zero_points;
  int zero = 0;
  float factor = 1;  // which backends apply to their sums
  /// With GPTQ's act-order, the stored column of each. Inputs must be put in the same order.
  std::shared_ptr<const std::vector<int64_t>> order;
  std::shared_ptr<const LowRank> adapter;  // of the whole stored matrix

  // Of the stored rows from first_row on, it has the first `run` of every `period`, less `skipped`.
  int64_t first_row = 0;
  int64_t run = 1;
  int64_t period = 1;
  int64_t skipped = 0;
  int64_t first_column = 0;  // of the fields

  StoredMatrix part(int64_t first, int64_t count) const {
    StoredMatrix some = *this;
    some.rows = count;
    some.skipped += first;
    return some;
  }
  /// Of a whole matrix whose rows are in `groups` groups: `count` rows of each, from `first` on.
  StoredMatrix part_of_each(int64_t groups, int64_t first, int64_t count) const {
    if (groups == 1) return part(first, count);
    StoredMatrix some = *this;
    some.rows = groups * count;
    some.first_row = first;
    some.run = count;
    some.period = rows / groups;
    return some;
  }
  /// Of a whole matrix with as many rows as `other` had: those that it has now.
  StoredMatrix with_rows_of(const StoredMatrix& other) const {
    StoredMatrix some = part(other.skipped, other.rows);
    some.first_row = other.first_row;
    some.run = other.run;
    some.period = other.period;
    return some;
  }
  /// From a multiple of block().
  StoredMatrix with_columns(Range range) const {
    StoredMatrix some = *this;
    some.columns = range.size();
    some.first_column += range.begin;
    if (!codes) some.data += range.begin / traits_of(format).block * column_bytes;
    return some;
  }
  /// Columns that cannot be parted.
  int64_t block() const {
    if (order) return columns;
    return is_plain(format) && scales ? kFloat8Block : traits_of(format).block;
  }

  int64_t stored_row(int64_t index) const {
    index += skipped;
    return first_row + (run == period ? index : index / run * period + index % run);
  }
  const std::byte* row(int64_t index) const { return data + stored_row(index) * row_bytes; }
  /// Of a field of whole bytes.
  const std::byte* entry(const Field& field, int64_t row, int64_t column) const {
    const int64_t bit = field.bit_of(field.rows, stored_row(row)) +
                        field.bit_of(field.columns, first_column + column);
    return &field.bytes[bit / 8];
  }
  /// The part of the file that holds its weights or codes.
  std::span<const std::byte> bytes() const {
    if (codes) return codes.bytes;
    const int64_t last = is_plain(format) ? (columns - 1) * column_bytes + 1 : row_bytes;
    return {row(0), row(rows - 1) + last};
  }
};

/// LoRA's change to a matrix, up * down. That to an embedding is down * transposed(up).
struct LowRank {
  StoredMatrix down, up;
};

/// Its rows must be consecutive.
inline StoredMatrix transposed(const StoredMatrix& plain) {
  StoredMatrix turned{plain.format, plain.columns,      plain.rows,
                      plain.row(0), plain.column_bytes, plain.row_bytes};
  turned.factor = plain.factor;
  return turned;
}

}  // namespace foveal
