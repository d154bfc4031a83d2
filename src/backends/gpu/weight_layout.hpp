// How a GPU holds a band of a matrix's outputs, in vectors of four words. A strip is four
// outputs, one in each lane of a vector.
//
//   codes     [strip][unit of 32 inputs][bits]   as the CPU's planes (gemm/block_layout.hpp) or
//   units
//                                                (gemm/grid_layout.hpp), or for a plain format the
//                                                words of each row, in lanes or else row after row
//   biases    [strip]                            float32, and then a vector of the sums' factor
//   headers   [strip][block][header words]       what the CPU has before a block's codes, or
//                                                float8's scales
#pragma once

#include "core/model_backend.hpp"

namespace foveal::gpu {

inline constexpr int64_t kVectorBytes = 16;

struct WeightLayout {
  WeightLayout(Format format, int64_t inputs, int64_t outputs, bool whole_rows = false);

  // In vectors, from the band's first.
  int64_t biases() const { return strips * units * bits; }
  int64_t factor() const { return biases() + strips; }
  int64_t headers() const { return factor() + 1; }
  int64_t vectors() const { return headers() + ceil_div(strips * blocks * header_words, 4); }

  bool operator==(const WeightLayout&) const = default;

  Format format;
  int64_t outputs, strips, units, bits;
  int64_t block, blocks, header_words;  // a block is so many inputs
  bool whole_rows;
};

WeightsSummary summarize(std::span<const Projection> parts, Gate gate);

/// What the 16 codes of a format with a table stand for, plus 128, a byte each.
std::array<uint32_t, 4> levels_of(Format format);

/// `projection`, from `first_output` on, quantized if it asks for that.
std::vector<uint32_t> lay_out(const Projection& projection, int64_t first_output,
                              const WeightLayout& layout);

}  // namespace foveal::gpu
