#pragma once

#include <cmath>
#include <numbers>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/simd/dot.hpp"
#include "core/problem.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class Rotator {
 public:
  Rotator(const RotaryTable& table, Arena& arena)
      : table_(table),
        pairs_(std::ssize(table.frequencies)),
        cosines_(arena.take<float>(pairs_)),
        sines_(arena.take<float>(pairs_)),
        unrotated_(arena.take<float>(2 * pairs_ + 2 * kLanes)) {}

  /// The result is always in half-split order: queries and keys agree, which is all a dot needs.
  void rotate(Row row, int64_t position, float* rotated) {
    const int64_t offset = position & (RotaryTable::kPeriod - 1);
    if (position - offset != base_) turn_to(position - offset);
    read_row(row, 2 * pairs_, unrotated_);
    for (int64_t pair = 0; pair < pairs_; pair += kLanes) {
      const int64_t left = pairs_ - pair;
      const Float base_cosine = load(cosines_ + pair, left);
      const Float base_sine = load(sines_ + pair, left);
      const Float offset_cosine = load(table_.cosines.data() + offset * pairs_ + pair, left);
      const Float offset_sine = load(table_.sines.data() + offset * pairs_ + pair, left);
      const Float cosine = fma(base_cosine, offset_cosine, -base_sine * offset_sine);
      const Float sine = fma(base_sine, offset_cosine, base_cosine * offset_sine);
      const auto [x, y] = load_pairs(pair);
      store(rotated + pair, fma(x, cosine, -y * sine), left);
      store(rotated + pairs_ + pair, fma(y, cosine, x * sine), left);
    }
  }

 private:
  std::array<Float, 2> load_pairs(int64_t first) const {
    if (!table_.interleaved) return {load(unrotated_ + first), load(unrotated_ + pairs_ + first)};
    return unzip(load(unrotated_ + 2 * first), load(unrotated_ + 2 * first + kLanes));
  }

  void turn_to(int64_t base) {
    constexpr double kTurn = 2 * std::numbers::pi;
    base_ = base;
    for (int64_t pair = 0; pair < pairs_; ++pair) {
      const double turns = static_cast<double>(base) * table_.frequencies[pair] * (1 / kTurn);
      const auto angle = static_cast<float>((turns - std::rint(turns)) * kTurn);
      cosines_[pair] = cosf(angle);
      sines_[pair] = sinf(angle);
    }
  }

  const RotaryTable& table_;
  int64_t pairs_;
  float* cosines_;  // at base_
  float* sines_;
  float* unrotated_;
  int64_t base_ = 1;  // no multiple of the period
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
