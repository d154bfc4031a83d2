// Fetching the next tile during the GEMMs of this one. The hardware cannot guess the next page,
// and a burst of prefetches stalls the core, so the inner loops issue a few at every step.
#pragma once

#include <utility>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/tile.hpp"
#include "backends/cpu/processor.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Fetches a request's queries or outputs, some rows ahead of their use.
class RowPrefetcher {
 public:
  RowPrefetcher(const Plan& plan, const Request& request, const Rows& rows)
      : request_(request), rows_(rows), lead_(ceil_div(kRowsAhead, plan.group_size())) {}

  void follow(int64_t query, int64_t head) const {
    if (query + lead_ >= request_.queries || !rows_.contiguous()) return;
    const auto first = reinterpret_cast<uintptr_t>(
        rows_.address(request_.batch, head, request_.first_query + query + lead_));
    const uintptr_t end = first + rows_.size * size_of(rows_.dtype);
    for (uintptr_t line = first - first % kCacheLine; line < end; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(line));
    }
  }

 private:
  static constexpr int64_t kRowsAhead = 16;

  const Request& request_;
  const Rows& rows_;
  int64_t lead_;  // in queries
};

/// On most cores one stream keeps too few reads in flight: hardware reads only a little way ahead.
inline constexpr int kStreams = 8;

/// Runs of memory of one length, which are fetched side by side.
struct Stripe {
  std::array<uintptr_t, kStreams> ends;
  int64_t bytes;  // 0 ends a list
  int64_t advance;

  static constexpr int64_t kStepBytes = kStreams * kCacheLine;

  /// One run of addresses, in parts or from start to end, as the processor prefers.
  static Stripe over(Range run) {
    const int64_t lines = ceil_div(run.size(), kStepBytes);
    const int64_t advance = kPrefersFewStreams ? kStepBytes : kCacheLine;
    const int64_t apart = kPrefersFewStreams ? kCacheLine : lines * kCacheLine;
    return {generate<kStreams>([&](int stream) -> uintptr_t {
              return run.begin + stream * apart + lines * advance;
            }),
            lines * advance, advance};
  }
};

/// Walks a list of stripes. Small enough for inner loops to hold a copy in registers.
class Prefetcher {
 public:
  Prefetcher() = default;
  /// Spreads `lines` of each stream over about `steps`.
  Prefetcher(const Stripe* stripes, int64_t lines, int64_t steps)
      : stripe_(stripes), offset_(-stripes->bytes), rate_(ceil_div(lines * kDue, steps)) {}

  FOVEAL_INLINE void step(int64_t steps = 1) {
    credit_ += steps * rate_;
    if (credit_ >= 0) fetch();
  }

  /// Are lines due so seldom that a whole inner loop can ask for its few beforehand?
  bool sparse() const { return rate_ <= kDue / 64; }

  FOVEAL_INLINE void burst(int64_t steps) {
    for (credit_ += steps * rate_; credit_ >= 0;) fetch();
  }

 private:
  static constexpr int64_t kDue = 1 << 20;

  /// Into the first-level cache, since only that sets Intel's own prefetcher going.
  FOVEAL_INLINE void fetch() {
    FOVEAL_UNROLL
    for (const uintptr_t end : stripe_->ends) {
      __builtin_prefetch(reinterpret_cast<const void*>(end + offset_));
    }
    credit_ -= kDue;
    offset_ += stripe_->advance;
    if (offset_ < 0) [[likely]]
      return;
    offset_ = -(++stripe_)->bytes;
    if (offset_ == 0) *this = {};
  }

  const Stripe* stripe_ = nullptr;
  int64_t offset_ = 0;
  int64_t rate_ = 0;
  int64_t credit_ = -1;
};

class PrefetchList {
 public:
  PrefetchList(Arena& arena, int64_t most_heads)
      : extents_(arena.take<Range>(most_extents(most_heads))),
        stripes_(arena.take<Stripe>(most_extents(most_heads) + 1)) {}

  Prefetcher start(const Tile& tile, const Problem& problem, Range heads, int64_t steps) {
    count_ = 0;
    bytes_ = 0;
    add(tile, problem.k, heads);
    if (problem.k_rope) add(tile, problem.k_rope, heads);
    if (problem.v.data != problem.k.data) add(tile, problem.v, heads);
    if (count_ == 0) return {};
    if (kPrefersFewStreams && bytes_ >= count_ * 2 * Stripe::kStepBytes) return in_order(steps);
    const int64_t lines = ceil_div(bytes_, kStreams * kCacheLine);
    // The last stream's share is made up by running a few lines on.
    extents_[count_ - 1].end += lines * kStreams * kCacheLine - bytes_;
    deal(lines * kCacheLine);
    return {stripes_, lines, steps};
  }

 private:
  static int64_t most_extents(int64_t heads) {
    return 3 * std::max(kMaxTileKeys, kFewRowsTileKeys * heads);
  }

  Prefetcher in_order(int64_t steps) {
    int64_t lines = 0;
    for (int64_t index = 0; index < count_; ++index) {
      stripes_[index] = Stripe::over(extents_[index]);
      lines += stripes_[index].bytes / Stripe::kStepBytes;
    }
    stripes_[count_].bytes = 0;
    return {stripes_, lines, steps};
  }

  /// Gives each stream the next `share` bytes of the extents.
  void deal(int64_t share) {
    std::array<const Range*, kStreams> extent;
    std::array<int64_t, kStreams> address;
    const Range* next = extents_;
    for (int64_t stream = 0, skip = 0; stream < kStreams; ++stream, skip += share) {
      while (skip >= next->size()) skip -= next++->size();
      extent[stream] = next;
      address[stream] = next->begin + skip;
    }
    Stripe* stripe = stripes_;
    for (; share > 0; share -= stripe++->bytes) {
      stripe->bytes = share;
      stripe->advance = kCacheLine;
      for (int stream = 0; stream < kStreams; ++stream) {
        if (address[stream] == extent[stream]->end) address[stream] = (++extent[stream])->begin;
        stripe->bytes = std::min(stripe->bytes, extent[stream]->end - address[stream]);
      }
      for (int stream = 0; stream < kStreams; ++stream) {
        stripe->ends[stream] = address[stream] += stripe->bytes;
      }
    }
    stripe->bytes = 0;
  }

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
      const auto first = reinterpret_cast<intptr_t>(cache.address(run.page, heads.begin, run.slot));
      for (int64_t outer = 0; outer < axes[1].count; ++outer) {
        for (int64_t inner = 0; inner < axes[0].count; ++inner) {
          const int64_t begin = first + outer * axes[1].stride + inner * axes[0].stride;
          extents_[count_] = Range{begin, begin + bytes}.widen_to(kCacheLine);
          bytes_ += extents_[count_++].size();
        }
      }
    }
  }

  Range* extents_;  // of addresses
  Stripe* stripes_;
  int64_t count_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
