// What each target compiles for GEMM and GEMV.
#pragma once

#include "core/arithmetic.hpp"
#include "formats/stored_matrix.hpp"

namespace foveal::cpu {

inline constexpr int64_t kPanelColumns = 64;
inline constexpr int64_t kLeastColumns = 16;  // a cache line of outputs

/// The weights of kPanelColumns outputs, as strips of one output for each lane. The same strip of
/// the next panel follows each strip, so that a run of panels is a few long streams of memory.
struct Panel {
  Format format;
  int64_t inputs;
  std::byte* data;
  int64_t strip_bytes;
  int64_t stride;                   // from strip to strip
  int64_t columns = kPanelColumns;  // fewer for a part of one

  std::byte* strip(int64_t index) const { return data + index * stride; }
};

/// The input of a GEMM, rounded to what the dot instruction takes.
struct PackedActivations {
  std::byte* data = nullptr;
  int64_t rows = 0;
};

struct GemmKernels {
  int64_t lanes;
  int64_t tile_rows;
  int64_t (*strip_bytes)(Format format, int64_t inputs);
  /// From the first rows of `matrix`, quantizing them if the panel has another format.
  void (*pack)(const StoredMatrix& matrix, const Panel& panel);
  void (*unpack)(const Panel& panel, int64_t column, float scale, float* out);

  int64_t (*input_row_bytes)(int64_t inputs);
  void (*prepare)(const float* x, int64_t inputs, PackedActivations packed, int64_t row);
  /// The narrowest part of a panel that so many rows can take.
  int64_t (*least_columns)(int64_t rows);
  /// Gives sums [rows, kPanelColumns], in one order of arithmetic for any rows and columns.
  void (*multiply)(const Panel& panel, PackedActivations packed, Range rows, float* sums);
};

struct FloatKernels : GemmKernels {};
struct BlockKernels : GemmKernels {};
struct Int8Kernels : GemmKernels {};
struct Int16Kernels : GemmKernels {
  bool beats_float32;
};

}  // namespace foveal::cpu
