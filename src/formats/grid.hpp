// Formats that store an index into a codebook, or grid, for every four or eight weights:
// weight = scale * step * (2 * multiple + 1) * level, with a multiple for each group.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace foveal {

// A point has a code of three bits for each weight. The first four are in the low halves of its
// bytes, and any others in the high halves. With a sign as its fourth bit, a code picks a level.
extern const uint32_t kIq1Grid[2048];
extern const uint32_t kIq2XxsGrid[256];
extern const uint32_t kIq2XsGrid[512];
extern const uint32_t kIq2SGrid[1024];
extern const uint32_t kIq3XxsGrid[256];
extern const uint32_t kIq3SGrid[512];
/// Point n is n in balanced ternary, with 1 added to each digit.
extern const std::array<uint32_t, 3281> kTernaryGrid;

struct Grid {
  /// What has a sign of its own.
  enum Signs {
    kOfWeights,
    kOfSevenWeights,  // in eight, with an even number set
    kOfPoints,
    kOfGroups
  };

  constexpr int index_bits() const { return std::bit_width(size - 1U); }

  const uint32_t* points = nullptr;
  unsigned size = 0;
  int weights = 0;  // of a point
  Signs signs = kOfWeights;
  float step = 1;
};

}  // namespace foveal
