// Fetching the next tile while a few rows read this one. Reading is then the whole cost, so it
// needs no pacing: each load asks for the same bytes of one row ahead.
#pragma once

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/tile.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// A row for each place of a tile.
struct RowsAhead {
  const std::byte** keys = nullptr;
  const std::byte** rope_keys = nullptr;
  const std::byte** values = nullptr;

  RowsAhead from(int64_t place) const { return {keys + place, rope_keys + place, values + place}; }
};

/// Into the second-level cache: the tiles of several heads would overflow the first.
FOVEAL_INLINE void fetch_ahead(const std::byte* row, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + offset), 0,
                     2);
}

/// The rows of all the heads of a tile, in the order in which they lie.
class RowList {
 public:
  RowList(Arena& arena, int64_t most_heads) {
    const auto take = [&] { return arena.take<const std::byte*>(most_heads * kFewRowsTileKeys); };
    rows_ = {take(), take(), take()};
  }

  RowsAhead list(const Tile& tile, const Problem& problem, Range heads) {
    add(tile, problem.k, heads, rows_.keys);
    if (problem.k_rope) add(tile, problem.k_rope, heads, rows_.rope_keys);
    add(tile, problem.v, heads, rows_.values);
    return rows_;
  }

 private:
  static void add(const Tile& tile, const Rows& cache, Range heads, const std::byte** rows) {
    const std::byte** const end = rows + heads.size() * kFewRowsTileKeys;
    for (const Run run : tile.runs()) {
      struct Axis {
        int64_t count, stride;
      };
      Axis inner{run.keys, cache.token_stride};
      Axis outer{heads.size(), cache.head_stride};
      if (outer.count > 1 && outer.stride < inner.stride) std::swap(inner, outer);
      const std::byte* first = cache.address(run.page, heads.begin, run.slot);
      for (int64_t line = 0; line < outer.count; ++line) {
        for (int64_t row = 0; row < inner.count; ++row) {
          *rows++ = first + line * outer.stride + row * inner.stride;
        }
      }
    }
    while (rows < end) *rows++ = reinterpret_cast<const std::byte*>(end);  // which is at hand
  }

  RowsAhead rows_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
