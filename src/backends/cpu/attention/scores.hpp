// From dot products to scores: scale, cap, bias, mask, and the keys that a row may not see.
#pragma once

#include "backends/cpu/attention/tile.hpp"
#include "backends/cpu/simd/mask.hpp"
#include "foveal/ops.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

struct QueryRow {
  Range keys;  // positions that causality, the window and the length leave, or places of a list
  int64_t position;
  float slope;
  Row mask;
  const MaskTile* mask_tiles;
};

/// Rows that are multiplied together.
struct RowGroup {
  Range rows;
  Range any_keys;   // that some row sees
  Range all_keys;   // that every row sees
  Range mask_rows;  // in a list of rows of mask tiles
};

class ScoreTransform {
 public:
  ScoreTransform(const Plan& plan, const Problem& problem)
      : problem_(problem),
        scale_(static_cast<float>(plan.scale * problem.k_scale)),
        cap_(plan.softcap),
        scaled_(cap_ != 0 || problem.alibi_slopes ||
                (problem.mask && problem.mask.dtype != DType::kBool) || scale_ < 1e-6F ||
                scale_ > 1e6F) {}

  /// What a score must still be multiplied by. Most calls leave the scale to the exponential.
  float unit() const { return scaled_ ? 1 : scale_; }

  QueryRow describe(const Plan& plan, const Request& request, int64_t query, int64_t head) const {
    QueryRow row{.keys = plan.places(request, query),
                 .position = plan.positions[request.first_token + query],
                 .slope = 0,
                 .mask = {},
                 .mask_tiles = nullptr};
    if (problem_.alibi_slopes) row.slope = read_one(problem_.alibi_slopes.at(0, head, 0));
    if (problem_.mask) {
      const int64_t token = request.first_query + query;
      row.mask = problem_.mask.at(request.batch, head, token);
      row.mask_tiles = reinterpret_cast<const MaskTile*>(
          problem_.mask_tiles.address(request.batch, head, token / kMaskTileQueries));
    }
    return row;
  }

  /// Are the scores of these keys right as they are?
  bool leaves(const RowGroup& group, Range keys) const {
    return !scaled_ && !problem_.mask && group.all_keys.begin <= keys.begin &&
           keys.end <= group.all_keys.end;
  }

  /// Each row of a mask tends to lie in a page of its own, far from any cache.
  void prefetch_masks(std::span<const QueryRow> rows, Range keys) const {
    if (!problem_.mask_tiles) return;
    for (const QueryRow& row : rows) {
      for (int64_t key = keys.begin; key < keys.end; key = round_up(key + 1, kMaskTileKeys)) {
        if (mask_tile(row.mask_tiles, key) != MaskTile::kMixed) continue;
        __builtin_prefetch(row.mask.from(key).data);
        __builtin_prefetch(row.mask.from(key | (kMaskTileKeys - 1)).data);
      }
    }
  }

  /// `keys` without the mask tiles at either end that are removed in all `mask_rows`.
  Range trim(std::span<const MaskTile* const> mask_rows, Range keys) const {
    if (!problem_.mask_tiles) return keys;
    const auto removed = [&](int64_t position) {
      for (const MaskTile* tiles : mask_rows) {
        if (mask_tile(tiles, position) != MaskTile::kRemoved) return false;
      }
      return true;
    };
    while (!keys.empty() && removed(keys.begin))
      keys.begin = round_up(keys.begin + 1, kMaskTileKeys);
    while (!keys.empty() && removed(keys.end - 1))
      keys.end = round_down(keys.end - 1, kMaskTileKeys);
    return keys;
  }

  /// `scores` is indexed by place in the tile. Removed keys get minus infinity.
  FOVEAL_INLINE void apply(const QueryRow& row, const Tile& tile, Range span, float* scores) const {
    if (scaled_) scale(row, tile.listed() ? 0 : row.slope, tile.origin(), span, scores);
    const Range seen = row.keys.intersect(tile.keys()).shift(-tile.origin());
    if (tile.listed()) {
      bias_listed(row, tile, seen, scores);
    } else if (problem_.mask) {
      mask(row, tile.origin(), seen.intersect(span), scores);
    }
    if (seen.begin > span.begin) remove({span.begin, std::min(seen.begin, span.end)}, scores);
    if (seen.end < span.end) remove({std::max(seen.end, span.begin), span.end}, scores);
  }

 private:
  MaskTile mask_tile(const MaskTile* tiles, int64_t position) const {
    return tiles[position / kMaskTileKeys * problem_.mask_tiles.feature_stride];
  }

  void scale(const QueryRow& row, float slope, int64_t origin, Range span, float* scores) const {
    const float scale = scale_;
    const float cap = cap_;
    const float inverse_cap = cap == 0 ? 0 : 1 / cap;
    for (int64_t place = span.begin; place < span.end; place += kLanes) {
      Float score = load(scores + place) * scale;
      if (cap != 0) score = soft_cap(score, cap, inverse_cap);
      if (slope != 0) {
        const Float distance = static_cast<float>(row.position - origin - place) - lane_numbers();
        score = fma(abs(distance), splat(-slope), score);
      }
      store(scores + place, score);
    }
  }

  /// May also change the places that share a vector with the ends of `places`.
  void mask(const QueryRow& row, int64_t origin, Range places, float* scores) const {
    if (places.empty()) return;
    for (int64_t begin = round_down(places.begin, kLanes); begin < places.end;) {
      const int64_t end = std::min(round_up(begin + 1, kMaskTileKeys), places.end);
      const MaskTile kind = mask_tile(row.mask_tiles, origin + begin);
      if (kind == MaskTile::kRemoved) {
        remove({begin, end}, scores);
      } else if (kind != MaskTile::kZero) {
        alignas(Float) float values[kMaskTileKeys];
        read_row(row.mask.from(origin + begin), end - begin, values);
        add_mask(values, row.mask.dtype, end - begin, scores + begin);
      }
      begin = end;
    }
  }

  FOVEAL_INLINE static void add_mask(const float* values, DType dtype, int64_t count,
                                     float* scores) {
    for (int64_t place = 0; place < count; place += kLanes) {
      const Float bias = mask_bias(load(values + place), dtype);
      store(scores + place, bias == -kInfinity ? bias : load(scores + place) + bias);
    }
  }

  /// ALiBi and the mask, for keys that are not neighbours.
  void bias_listed(const QueryRow& row, const Tile& tile, Range places, float* scores) const {
    for (int64_t place = places.begin; row.slope != 0 && place < places.end; ++place) {
      scores[place] -=
          row.slope * static_cast<float>(std::abs(row.position - tile.position(place)));
    }
    if (!problem_.mask) return;
    const int64_t bytes = size_of(row.mask.dtype);
    std::byte gathered[kMaxTileKeys * kSize<float>];
    std::fill_n(gathered, places.begin * bytes, std::byte{});
    for (int64_t place = places.begin; place < places.end; ++place) {
      std::copy_n(row.mask.from(tile.position(place)).data, bytes, gathered + place * bytes);
    }
    alignas(Float) float values[kMaxTileKeys];
    read_row({gathered, row.mask.dtype, bytes}, places.end, values);
    add_mask(values, row.mask.dtype, places.end, scores);
  }

  static void remove(Range places, float* scores) {
    for (int64_t place = round_down(places.begin, kLanes); place < places.end; place += kLanes) {
      const Float lanes = lane_numbers() + static_cast<float>(place);
      const Int inside =
          (lanes >= static_cast<float>(places.begin)) & (lanes < static_cast<float>(places.end));
      store(scores + place, inside != 0 ? splat(-kInfinity) : load(scores + place));
    }
  }

  const Problem& problem_;
  float scale_;
  float cap_;
  bool scaled_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
