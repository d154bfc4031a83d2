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
  bool knows(int64_t rows) const { return points_[index_of(rows)].samples == 2; }

  /// 0 until something has been observed.
  double seconds(int64_t rows) const {
    const auto own = static_cast<double>(rows);
    const auto [below, above] = around(own, own);
    // What is untried is taken to be half a row cheaper, so that it is tried.
    const double hope = points_[index_of(rows)].samples > 0 || below.samples == 0 ? 0 : 0.5;
    return level_ * between(steadied(below), steadied(above), own - hope);
  }

  void observe(int64_t rows, double seconds) {
    const bool exact = rows <= kExactRows;
    const uint64_t counted = exact ? rows : std::bit_floor<uint64_t>(rows - 1) * 3 / 2;
    Point& point = points_[index_of(rows)];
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

  static size_t index_of(int64_t rows) {
    return rows <= kExactRows ? rows
                              : kExactRows + std::bit_width<uint64_t>((rows - 1) / kExactRows);
  }

  /// The last point up to `low`, and the first from `high` on.
  std::pair<Point, Point> around(double low, double high) const {
    Point below, above;
    for (const Point& point : points_) {
      if (point.samples > 0 && point.rows <= low) below = point;
      if (point.samples > 0 && point.rows >= high && above.samples == 0) above = point;
    }
    return {below, above};
  }

  /// A lone sample may be an outlier, so it may not lie above the line between its neighbours.
  /// The last has one neighbour, and is not believed if its rows each cost more than that one's.
  Point steadied(Point own) const {
    if (own.samples != 1) return own;
    const auto [below, above] = around(own.rows - 1, own.rows + 1);
    if (below.samples > 0 && (above.samples > 0 || own.cost / own.rows > below.cost / below.rows))
      own.cost = std::min(own.cost, between(below, above, own.rows));
    return own;
  }

  /// Either point may be absent.
  static double between(Point below, Point above, double rows) {
    if (below.samples > 0 && above.samples > 0 && below.rows < above.rows) {
      return std::lerp(below.cost, above.cost, (rows - below.rows) / (above.rows - below.rows));
    }
    const Point nearest = below.samples > 0 ? below : above;
    return nearest.cost * (kUsualFreeRows + rows) / (kUsualFreeRows + nearest.rows);
  }

  std::array<Point, kExactRows + 8> points_{};
  double level_ = 1;
};

}  // namespace foveal::engine
