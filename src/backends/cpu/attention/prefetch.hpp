// Fetching the next tile during the products of this one. The hardware cannot guess the next page,
// and a burst of prefetches stalls the core, so the inner loops issue a few at every step.
#pragma once

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/tile.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

struct Extent {
  uintptr_t begin;
  uintptr_t end;
};

/// Walks a list of extents. Small enough for inner loops to hold a copy in registers.
struct Prefetcher {
  uintptr_t next = 0;
  uintptr_t end = 0;
  const Extent* following = nullptr;  // the list ends with an empty extent
  uintptr_t gap = kCacheLine;         // bytes between prefetches: less repeats lines, and slows down

  template <int kCount>
  FOVEAL_INLINE void step() {
    if (next >= end) {
      if (following->end == 0) return;
      next = following->begin;
      end = following->end;
      ++following;
    }
    FOVEAL_UNROLL
    for (int index = 0; index < kCount; ++index) {
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
      next += gap;
    }
  }
};

class PrefetchList {
 public:
  PrefetchList(Arena& arena, int64_t most_heads)
      : extents_(arena.take<Extent>(3 * kMaxTileKeys * most_heads + 1)) {}

  /// Spreads the tile's bytes over about `prefetches` prefetches.
  Prefetcher start(const Tile& tile, const Problem& problem, Range heads, int64_t prefetches) {
    count_ = 0;
    bytes_ = 0;
    add(tile, problem.k, heads);
    if (problem.k_rope) add(tile, problem.k_rope, heads);
    if (problem.v.data != problem.k.data) add(tile, problem.v, heads);
    extents_[count_] = {0, 0};
    const uint64_t gap = std::bit_ceil<uint64_t>(bytes_ / prefetches);
    return {.following = extents_, .gap = std::clamp<uint64_t>(gap, 16, kCacheLine)};
  }

 private:
  void add(const Tile& tile, const Rows& cache, Range heads) {
    if (!cache.contiguous()) return;
    const int64_t row_bytes = cache.size * size_of(cache.dtype);
    const int64_t together = cache.head_stride == row_bytes ? heads.size() : 1;
    const int64_t width = together * row_bytes;
    for (int64_t head = heads.begin; head < heads.end; head += together) {
      for (const Run run : tile.runs()) {
        const std::byte* first = cache.address(run.page, head, run.slot);
        if (cache.token_stride == width) {
          add(first, run.keys * width);
        } else {
          for (int64_t key = 0; key < run.keys; ++key) add(first + key * cache.token_stride, width);
        }
      }
    }
  }

  void add(const std::byte* first, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(first);
    extents_[count_++] = {begin - begin % kCacheLine, begin + bytes};
    bytes_ += bytes;
  }

  Extent* extents_;
  int64_t count_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
