// Quantizes plain weights to a block format with no table, a row in each lane.
#pragma once

#include <algorithm>

#include "backends/cpu/gemm/block_layout.hpp"
#include "backends/cpu/gemm/plain_rows.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

class Quantizer {
 public:
  Quantizer(const StoredMatrix& matrix, int64_t first_row, const BlockLayout& layout)
      : matrix_(matrix),
        first_row_(first_row),
        layout_(layout),
        lowest_(static_cast<float>(-layout.zero)),
        highest_(lowest_ + static_cast<float>((1 << layout.bits) - 1)) {}

  void read(int64_t index, LooseBlock& block) {
    load_block(index);
    std::array<Grid, 16> grids;
    for (int group = 0; group < layout_.groups; ++group) grids[group] = search(group);
    if (layout_.groups == 1) {
      grids[0].scale = to_half(grids[0].scale, block.scale);
    } else {
      share_scales(grids, block);
    }
    for (int first = 0; first < layout_.block; first += layout_.group) {
      const Grid grid = grids[first / layout_.group];
      const Float inverse = invert(grid.scale);
      for (int input = first; input < first + layout_.group; ++input) {
        const auto code =
            bit_cast<Words>(to_nearest_int(level(weights_[input], grid, inverse)) + layout_.zero);
        Words& step = block.codes[input / 4];
        step = input % 4 == 0 ? code : step | code << 8 * (input % 4);
      }
    }
    // No weight that is not finite may pass for a number.
    Float poison{};
    for (int input = 0; input < layout_.block; ++input) poison += weights_[input] * 0;
    block.scale = poison == 0 ? block.scale : Words{} + 0x7e00;
  }

 private:
  /// The weights scale * level + offset.
  struct Grid {
    Float scale{}, offset{};
  };
  struct Fit {
    Grid grid;
    Float error = splat(kInfinity);

    void keep_better(Grid other, Float other_error) {
      const Int better = other_error < error;
      grid = {better != 0 ? other.scale : grid.scale, better != 0 ? other.offset : grid.offset};
      error = better != 0 ? other_error : error;
    }
  };

  static Float invert(Float x) { return abs(x) > 1e-30F ? 1 / x : Float{}; }
  static Float larger(Float a, Float b) { return abs(a) > abs(b) ? a : b; }
  static Float to_half(Float value, Words& bits) {
    const Halves rounded = to_float16(value);
    bits = widen(rounded);
    return from_float16(rounded);
  }

  Float level(Float weight, Grid grid, Float inverse) const {
    return nearest(clamp((weight - grid.offset) * inverse, lowest_, highest_));
  }

  void load_block(int64_t index) {
    for (int input = 0; input < layout_.block; input += kLanes) {
      std::array<Float, kLanes> square;
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = read_weights(matrix_, std::min(first_row_ + lane, matrix_.rows - 1),
                                    index * layout_.block + input);
      }
      transpose(square);
      std::ranges::copy(square, &weights_[input]);
    }
  }

  /// Tries grids that span a little more or less than the group, each refitted by least squares to
  /// the levels that it gives. Large weights count for more.
  Grid search(int group) {
    const std::span<const Float> weights(&weights_[group * layout_.group], layout_.group);
    Float* importance = &importance_[group * layout_.group];
    Float least{}, most{}, squares{};
    for (const Float weight : weights) {
      least = min(least, weight);
      most = max(most, weight);
      squares += weight * weight;
    }
    if (layout_.bits == 8) return {abs(larger(least, most)) / 127, Float{}};

    Float total{}, sum{}, sum_of_squares{};
    for (size_t input = 0; input < weights.size(); ++input) {
      const Float weight = weights[input];
      importance[input] = squares / static_cast<float>(weights.size()) + weight * weight;
      total += importance[input];
      sum += importance[input] * weight;
      sum_of_squares += importance[input] * weight * weight;
    }
    Fit best;
    for (int trial = -10; trial <= 10; ++trial) {
      const float slack = 0.1F * static_cast<float>(trial);
      const Grid tried = layout_.offsets ? Grid{(most - least) / (highest_ + slack), least}
                                         : Grid{larger(least, most) / (lowest_ + slack), Float{}};
      const Float inverse = invert(tried.scale);
      Float levels{}, level_squares{}, products{};
      for (size_t input = 0; input < weights.size(); ++input) {
        const Float chosen = level(weights[input], tried, inverse);
        const Float weighted = importance[input] * chosen;
        levels += weighted;
        level_squares = fma(weighted, chosen, level_squares);
        products = fma(weighted, weights[input], products);
      }
      Grid fitted;
      if (layout_.offsets) {
        const Float mean = levels * invert(total);
        const Float slope = (products - mean * sum) * invert(level_squares - mean * levels);
        fitted.offset = min(Float{}, sum * invert(total) - slope * mean);
      }
      fitted.scale = (products - fitted.offset * levels) * invert(level_squares);
      best.keep_better(fitted, sum_of_squares - fitted.scale * products - fitted.offset * sum);
    }
    return best.grid;
  }

  Float error_of(int group, Grid grid) const {
    const Float inverse = invert(grid.scale);
    Float error{};
    for (int input = group * layout_.group; input < (group + 1) * layout_.group; ++input) {
      const Float weight = weights_[input];
      const Float miss = fma(level(weight, grid, inverse), grid.scale, grid.offset) - weight;
      error = fma(miss * miss, importance_[input], error);
    }
    return error;
  }

  /// Moves each grid to the best of the nearest multiples of the block's own scale and offset.
  void share_scales(std::array<Grid, 16>& grids, LooseBlock& block) const {
    const float least = layout_.offsets ? 0 : -127;
    const float most = layout_.offsets ? 63 : 127;
    Grid extreme;
    for (const Grid& grid : std::span(grids).first(layout_.groups)) {
      extreme = {larger(extreme.scale, grid.scale), larger(extreme.offset, grid.offset)};
    }
    const Grid unit{to_half(extreme.scale / most, block.scale),
                    to_half(extreme.offset / most, block.offset)};
    const Grid inverse{invert(unit.scale), invert(unit.offset)};
    for (int group = 0; group < layout_.groups; ++group) {
      const auto multiple = [&](Float ratio, int side) {
        return nearest(clamp(ratio + (side == 0 ? -0.5F : 0.5F), least, most));
      };
      Fit best;
      for (int corner = 0; corner < (layout_.offsets ? 4 : 2); ++corner) {
        const Grid multiples{multiple(grids[group].scale * inverse.scale, corner % 2),
                             multiple(grids[group].offset * inverse.offset, corner / 2)};
        best.keep_better(multiples, error_of(group, {multiples.scale * unit.scale,
                                                     multiples.offset * unit.offset}));
      }
      block.scale_multiples[group] = to_nearest_int(best.grid.scale);
      block.offset_multiples[group] = to_nearest_int(best.grid.offset);
      grids[group] = {best.grid.scale * unit.scale, best.grid.offset * unit.offset};
    }
  }

  const StoredMatrix& matrix_;
  int64_t first_row_;
  const BlockLayout& layout_;
  float lowest_, highest_;  // of the levels
  std::array<Float, 256> weights_, importance_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
