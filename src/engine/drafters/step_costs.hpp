#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace foveal::engine {

/// How long a forward pass of so many rows takes, as measured. Only some numbers of rows are in
/// use at a time, so whatever slows them all, such as a longer context, is kept apart.
class StepCosts {
 public:
  /// 0 until something has been observed.
  double seconds(int64_t rows) const {
    Point below, above;
    for (size_t index = points_.size(); index-- > 0 && below.rows == 0;) {
      if (points_[index].rows == 0) continue;
      Point point = points_[index];
      if (above.rows > 0) point.cost = std::min(point.cost, above.cost);  // it was an outlier
      (point.rows > static_cast<double>(rows) ? above : below) = point;
    }
    const auto own = static_cast<double>(rows);
    if (below.rows > 0 && above.rows > 0) {
      return level_ *
             std::lerp(below.cost, above.cost, (own - below.rows) / (above.rows - below.rows));
    }
    const Point nearest = below.rows > 0 ? below : above;
    return level_ * nearest.cost * (kUsualFreeRows + own) / (kUsualFreeRows + nearest.rows);
  }

  void observe(int64_t rows, double seconds) {
    const bool exact = rows <= kExactRows;
    const uint64_t counted = exact ? rows : std::bit_floor<uint64_t>(rows - 1) * 3 / 2;
    Point& point =
        points_[exact ? rows : kExactRows + std::bit_width<uint64_t>((rows - 1) / kExactRows)];
    point.rows = static_cast<double>(counted);
    const double cost = std::max(seconds, 1e-9) * point.rows / static_cast<double>(rows) / level_;
    if (point.samples < 2) {  // the first ones may touch new memory, or compile shaders
      point.cost = point.samples++ == 0 ? cost : std::min(point.cost, cost);
      return;
    }
    const double surprise = std::clamp(cost / point.cost, 2.0 / 3, 1.5);
    point.cost *= std::pow(surprise, 0.125);
    if (exact) level_ *= std::pow(surprise, 0.25);
  }

 private:
  static constexpr int64_t kExactRows = 32;
  static constexpr double kUsualFreeRows = 12;  // what reading the weights is taken to be worth

  struct Point {
    double rows = 0, cost = 0;
    int samples = 0;
  };

  std::array<Point, kExactRows + 8> points_{};
  double level_ = 1;
};

}  // namespace foveal::engine
