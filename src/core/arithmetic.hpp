// Integer helpers for sizes and positions. Arguments are not negative.
#pragma once

#include <cstdint>

namespace foveal {

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}
constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}
constexpr int64_t round_down(int64_t value, int64_t multiple) { return value - value % multiple; }

/// The integers from `begin` up to, but without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr bool empty() const { return end <= begin; }
  constexpr int64_t size() const { return empty() ? 0 : end - begin; }
  constexpr bool contains(int64_t value) const { return begin <= value && value < end; }

  constexpr Range intersect(Range other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }
  /// The smallest range that holds both.
  constexpr Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
  }
  constexpr Range shift(int64_t distance) const { return {begin + distance, end + distance}; }
  constexpr Range widen_to(int64_t multiple) const {
    return {round_down(begin, multiple), round_up(end, multiple)};
  }
  /// Part `index` of `count` nearly equal parts.
  constexpr Range part(int64_t index, int64_t count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

}  // namespace foveal
