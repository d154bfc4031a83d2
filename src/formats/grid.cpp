#include "formats/grid.hpp"

namespace foveal {

#include "formats/grids.inc"

constexpr std::array<uint32_t, 3281> kTernaryGrid = [] {
  std::array<uint32_t, 3281> points{};
  for (uint32_t number = points.size() - 1; uint32_t& point : points) {
    for (uint32_t weight = 0, rest = number++; weight < 8; ++weight, rest /= 3) {
      point |= rest % 3 << (8 * (weight % 4) + 4 * (weight / 4));
    }
  }
  return points;
}();

}  // namespace foveal
