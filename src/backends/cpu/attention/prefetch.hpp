// Fetching the next tile during the products of this one. The hardware cannot guess the next page,
// and a burst of prefetches stalls the core, so the inner loops issue a few at every step.
#pragma once

#include <utility>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/tile.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

inline void prefetch_row(const Rows& rows, int64_t batch, int64_t head, int64_t token) {
  if (!rows.contiguous()) return;
  const auto first = reinterpret_cast<uintptr_t>(rows.address(batch, head, token));
  const uintptr_t end = first + rows.size * size_of(rows.dtype);
  for (uintptr_t line = first - first % kCacheLine; line < end; line += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
}

/// The first half of a run of memory, and how far on the second is: two streams keep more reads in
/// flight than one. Keys and values would be a poor pair, since large arrays are often a distance
/// apart that collides in Zen's first-level cache.
struct Extent {
  uintptr_t begin;
  uintptr_t end;
  uintptr_t twin;
};

/// Walks a list of extents. Small enough for inner loops to hold a copy in registers.
struct Prefetcher {
  Extent left{};
  const Extent* following = nullptr;  // the list ends with an empty extent
  uintptr_t gap = kCacheLine;         // between prefetches: less repeats lines, to go slower
  int64_t owed = 0;                   // bytes, between bursts

  template <int kPairs>
  FOVEAL_INLINE void step() {
    if (left.begin >= left.end) {
      if (following->end == 0) return;
      left = *following++;
    }
    FOVEAL_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      __builtin_prefetch(reinterpret_cast<const void*>(left.begin), 0, 2);
      __builtin_prefetch(reinterpret_cast<const void*>(left.begin + left.twin), 0, 2);
      left.begin += gap;
    }
  }

  /// Are lines due so seldom that a whole inner loop can ask for its few beforehand?
  bool sparse() const { return gap <= 4 || (following->end == 0 && left.begin >= left.end); }

  /// Does the work of so many steps, asking for each line once.
  FOVEAL_INLINE void burst(int64_t steps) {
    const uintptr_t own_gap = std::exchange(gap, kCacheLine);
    for (owed += steps * static_cast<int64_t>(own_gap); owed > 0; owed -= kCacheLine) step<1>();
    gap = own_gap;
  }
};

class PrefetchList {
 public:
  PrefetchList(Arena& arena, int64_t most_heads)
      : extents_(arena.take<Extent>(3 * kMaxTileKeys * most_heads + 1)) {}

  /// Spreads the tile's bytes over about `pairs` pairs of prefetches.
  Prefetcher start(const Tile& tile, const Problem& problem, Range heads, int64_t pairs) {
    count_ = 0;
    bytes_ = 0;
    add(tile, problem.k, heads);
    if (problem.k_rope) add(tile, problem.k_rope, heads);
    if (problem.v.data != problem.k.data) add(tile, problem.v, heads);
    extents_[count_] = {};

    return {
        .following = extents_,
        .gap = static_cast<uintptr_t>(std::clamp<int64_t>(ceil_div(bytes_, pairs), 1, kCacheLine))};
  }

 private:
  void add(const Tile& tile, const Rows& cache, Range heads) {
    if (!cache.contiguous()) return;
    for (const Run run : tile.runs()) {
      // The axis of the smaller stride goes first, and each joins the bytes if it follows on.
      struct Axis {
        int64_t count, stride;
      };
      std::array<Axis, 2> axes{{{run.keys, cache.token_stride}, {heads.size(), cache.head_stride}}};
      if (axes[1].stride < axes[0].stride) std::swap(axes[0], axes[1]);
      int64_t bytes = cache.size * size_of(cache.dtype);
      for (Axis& axis : axes) {
        if (axis.stride >= 0 && axis.stride <= bytes + kCacheLine) {
          bytes += (std::exchange(axis.count, 1) - 1) * axis.stride;
        }
      }
      const auto first =
          reinterpret_cast<uintptr_t>(cache.address(run.page, heads.begin, run.slot));
      for (int64_t outer = 0; outer < axes[1].count; ++outer) {
        for (int64_t inner = 0; inner < axes[0].count; ++inner) {
          const uintptr_t begin = first + outer * axes[1].stride + inner * axes[0].stride;
          const auto skew = static_cast<int64_t>(begin % kCacheLine);
          const int64_t half = round_up(ceil_div(skew + bytes, 2), kCacheLine);
          extents_[count_++] = {begin - skew, begin - skew + half, static_cast<uintptr_t>(half)};
          bytes_ += half;
        }
      }
    }
  }

  Extent* extents_;
  int64_t count_ = 0;
  int64_t bytes_ = 0;  // of one stream
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
