#include "model/vision/spec.hpp"

namespace foveal::engine {

void LearnedPositions::add(Grid patches, Grid place, std::span<float> out) const {
  const auto add_row = [&](int64_t row, double weight) {
    if (weight == 0) return;
    const float* values = &table[row * out.size()];
    for (float& sum : out) sum += static_cast<float>(weight) * *values++;
  };
  if (kind == kAxes) {
    add_row(place.columns, 1);
    return add_row(side + place.rows, 1);
  }
  // Bilinear, with the corners aligned.
  const auto locate = [&](int64_t index, int64_t count) {
    const int64_t steps = std::max<int64_t>(count - 1, 1);
    const int64_t scaled = index * (side - 1);
    return std::pair(scaled / steps,
                     static_cast<double>(scaled % steps) / static_cast<double>(steps));
  };
  const auto [row, down] = locate(place.rows, patches.rows);
  const auto [column, across] = locate(place.columns, patches.columns);
  add_row(row * side + column, (1 - down) * (1 - across));
  add_row(row * side + column + 1, (1 - down) * across);
  add_row((row + 1) * side + column, down * (1 - across));
  add_row((row + 1) * side + column + 1, down * across);
}

}  // namespace foveal::engine
