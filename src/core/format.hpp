// How the weights of a matrix are stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal {

/// The plain formats come first, and are numbered as their DType.
enum class Format {
  kFloat32,
  kFloat16,
  kBfloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ2_K,
  kQ3_K,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIq4Nl,
  kIq4Xs,
  kMxfp4,
  kInt8,  // never stored: see backends/cpu/gemm/int8_kernels.cpp
};

/// Every block format holds weight = scale * (code - zero) + offset, with a scale and an offset for
/// each group. In a block of several groups, those are small multiples of the block's own.
struct FormatTraits {
  std::string_view name;
  int block = 1;  // weights
  int block_bytes = 0;
  int bits = 0;  // of a code
  int group = 0;
  int zero = 0;
  bool offsets = false;
  const int8_t* table = nullptr;  // gives what a code stands for, in place of code - zero
};

inline constexpr int8_t kNonlinearLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr int8_t kDoubledE2M1[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};

/// In the order of Format.
inline constexpr FormatTraits kFormats[] = {
    {"float32", 1, 4},
    {"float16", 1, 2},
    {"bfloat16", 1, 2},
    {"float8_e4m3fn", 1, 1},
    {"float8_e5m2", 1, 1},
    {"q8_0", 32, 34, 8, 32, 128},
    {"q4_0", 32, 18, 4, 32, 8},
    {"q4_1", 32, 20, 4, 32, 0, true},
    {"q5_0", 32, 22, 5, 32, 16},
    {"q5_1", 32, 24, 5, 32, 0, true},
    {"q2_k", 256, 84, 2, 16, 0, true},
    {"q3_k", 256, 110, 3, 16, 4},
    {"q4_k", 256, 144, 4, 32, 0, true},
    {"q5_k", 256, 176, 5, 32, 0, true},
    {"q6_k", 256, 210, 6, 16, 32},
    {"iq4_nl", 32, 18, 4, 32, 0, false, kNonlinearLevels},
    {"iq4_xs", 256, 136, 4, 32, 0, false, kNonlinearLevels},
    {"mxfp4", 32, 17, 4, 32, 0, false, kDoubledE2M1},
    {"int8", 32, 32, 8, 32},
};

constexpr const FormatTraits& traits_of(Format format) {
  return kFormats[static_cast<int>(format)];
}
constexpr bool is_plain(Format format) { return format < Format::kQ8_0; }
constexpr bool is_block(Format format) { return !is_plain(format) && format != Format::kInt8; }
constexpr bool is_float(Format format) { return format <= Format::kBfloat16; }
constexpr DType dtype_of(Format plain) { return static_cast<DType>(plain); }
constexpr Format format_of(DType floating) { return static_cast<Format>(floating); }
static_assert(dtype_of(Format::kFloat8E5M2) == DType::kFloat8E5M2);

/// Float8 weights have a scale for each square of this size.
inline constexpr int64_t kFloat8Block = 128;

/// Some rows of a matrix [outputs, inputs], as a checkpoint holds it in host memory.
struct StoredMatrix {
  Format format = Format::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;
  int64_t row_bytes = 0;
  int64_t column_bytes = 0;  // of a plain format, which may lie transposed

  // Float8, and the MXFP4 of safetensors, keep their scales apart.
  const std::byte* scales = nullptr;
  DType scale_dtype = DType::kFloat32;
  int64_t scale_row_bytes = 0;

  // Of the stored rows from first_row on, it has the first `run` of every `period`, less `skipped`.
  int64_t first_row = 0;
  int64_t run = 1;
  int64_t period = 1;
  int64_t skipped = 0;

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

  int64_t stored_row(int64_t index) const {
    index += skipped;
    return first_row + (run == period ? index : index / run * period + index % run);
  }
  const std::byte* row(int64_t index) const { return data + stored_row(index) * row_bytes; }
  const std::byte* scales_of(int64_t index) const {
    const int64_t sharing = is_plain(format) ? kFloat8Block : 1;
    return scales + stored_row(index) / sharing * scale_row_bytes;
  }
};

/// Its rows must be consecutive.
inline StoredMatrix transposed(const StoredMatrix& plain) {
  return {plain.format, plain.columns,      plain.rows,
          plain.row(0), plain.column_bytes, plain.row_bytes};
}

}  // namespace foveal
