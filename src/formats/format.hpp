// The types that weights may have.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "formats/grid.hpp"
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
  kNvfp4,
  kQ1_0,
  kQ2_0,
  kTq2_0,
  kTq1_0,
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  kInt4G64,  // from here on, never in GGUF
  kInt4G128,
  kInt8G32,
  kInt8G64,
  kInt8G128,
  kInt8,   // never stored: see backends/cpu/gemm/int8_kernels.cpp
  kInt16,  // likewise, in int16_kernels.cpp
};

/// A block format holds weight = scale * (code - zero) + offset, with a scale and an offset for
/// each group. In a block of several groups, those are small multiples of the block's own.
struct FormatTraits {
  /// Each of the last two is halved, since their table is doubled.
  enum Scale { kFloat16, kPowerOfTwo, kFloat8OfEachGroup };

  std::string_view name;
  int block = 1;  // weights
  int block_bytes = 0;
  int bits = 0;  // of a code; with a grid, words of low index bits and of signs for 32 weights
  int group = 0;
  int zero = 0;
  bool offsets = false;
  std::span<const int8_t> table;  // gives what a code stands for, in place of code - zero
  Scale scale = kFloat16;
  Grid grid;  // if codes come from one
};

inline constexpr int8_t kNonlinearLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                1,    13,   25,  38,  53,  69,  89,  113};
inline constexpr int8_t kDoubledE2M1[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};
inline constexpr int8_t kBinaryLevels[16] = {-1, 1};
inline constexpr int8_t kTernaryLevels[16] = {-1, 0, 1, 0, 0, 0, 0, 0, 1, 0, -1};
/// Here a sign is that of an eighth which is added to -1, 0 or 1.
inline constexpr int8_t kIq1Levels[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
inline constexpr int8_t kIq2Levels[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
inline constexpr int8_t kIq3XxsLevels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                             -4, -12, -20, -28, -36, -44, -52, -62};
inline constexpr int8_t kIq3SLevels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                           -1, -3, -5, -7, -9, -11, -13, -15};

constexpr FormatTraits grid_format(std::string_view name, int block_bytes, int group,
                                   std::span<const int8_t> table, Grid grid) {
  const int words = 8 / grid.weights + (grid.signs < Grid::kOfPoints ? 1 : 0);
  return {name, 256, block_bytes, words, group, 0, false, table, FormatTraits::kFloat16, grid};
}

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
    {"mxfp4", 32, 17, 4, 32, 0, false, kDoubledE2M1, FormatTraits::kPowerOfTwo},
    {"nvfp4", 64, 36, 4, 16, 0, false, kDoubledE2M1, FormatTraits::kFloat8OfEachGroup},
    {"q1_0", 128, 18, 1, 128, 0, false, kBinaryLevels},
    {"q2_0", 64, 18, 2, 64, 1},
    {"tq2_0", 256, 66, 2, 256, 1},
    grid_format("tq1_0", 54, 256, kTernaryLevels,
                {kTernaryGrid.data(), kTernaryGrid.size(), 8, Grid::kOfPoints}),
    grid_format("iq1_s", 50, 32, kIq1Levels, {kIq1Grid, 2048, 8, Grid::kOfGroups, 0.125}),
    grid_format("iq1_m", 56, 16, kIq1Levels, {kIq1Grid, 2048, 8, Grid::kOfPoints, 0.125}),
    grid_format("iq2_xxs", 66, 32, kIq2Levels, {kIq2XxsGrid, 256, 8, Grid::kOfSevenWeights, 0.125}),
    grid_format("iq2_xs", 74, 16, kIq2Levels, {kIq2XsGrid, 512, 8, Grid::kOfSevenWeights, 0.125}),
    grid_format("iq2_s", 82, 16, kIq2Levels, {kIq2SGrid, 1024, 8, Grid::kOfWeights, 0.125}),
    grid_format("iq3_xxs", 98, 32, kIq3XxsLevels,
                {kIq3XxsGrid, 256, 4, Grid::kOfSevenWeights, 0.25}),
    grid_format("iq3_s", 110, 32, kIq3SLevels, {kIq3SGrid, 512, 4, Grid::kOfWeights}),
    {"int4_g64", 64, 36, 4, 64, 0, true},
    {"int4_g128", 128, 68, 4, 128, 8, true},  // so that offsets from zero points are small
    {"int8_g32", 32, 36, 8, 32, 128, true},
    {"int8_g64", 64, 68, 8, 64, 128, true},
    {"int8_g128", 128, 132, 8, 128, 128, true},
    {"int8", 32, 32, 8, 32},
    {"int16", 32, 64, 16, 32},
};

constexpr const FormatTraits& traits_of(Format format) {
  return kFormats[static_cast<int>(format)];
}
constexpr bool is_plain(Format format) { return format < Format::kQ8_0; }
constexpr bool is_block(Format format) { return !is_plain(format) && format < Format::kInt8; }
constexpr bool is_float(Format format) { return format <= Format::kBfloat16; }
constexpr bool has_grid(Format format) { return traits_of(format).grid.size > 0; }
constexpr DType dtype_of(Format plain) { return static_cast<DType>(plain); }
constexpr Format format_of(DType floating) { return static_cast<Format>(floating); }
static_assert(dtype_of(Format::kFloat8E5M2) == DType::kFloat8E5M2);

/// In memory, float8 weights have a scale for so many inputs of each output.
inline constexpr int64_t kFloat8Block = 128;

}  // namespace foveal
