#pragma once

#include <algorithm>
#include <array>

#include "backends/cpu/thread_pool.hpp"
#include "core/arithmetic.hpp"
#include "foveal/runtime.hpp"

namespace foveal::cpu {

/// Calls body(range) on parts of 0 to `count`, each with enough elements to be worth a handover.
template <class Body>
void parallel_ranges(int64_t count, int64_t elements_each, const Body& body) {
  constexpr int64_t kPartElements = 32768;
  const int64_t part = ceil_div(kPartElements, std::max<int64_t>(elements_each, 1));
  parallel_for(ceil_div(count, part), threads(), [&](int64_t index, Worker) {
    body(Range{index * part, std::min(count, (index + 1) * part)});
  });
}

/// Likewise, with body(index).
template <class Body>
void parallel_each(int64_t count, int64_t elements_each, const Body& body) {
  parallel_ranges(count, elements_each, [&](Range part) {
    for (int64_t index = part.begin; index < part.end; ++index) body(index);
  });
}

/// Calls body(unit, worker) for each unit. A thread goes through its own run of them in order,
/// which keeps its streams of memory long, and then helps with the runs of a few others.
template <class Body>
void parallel_shares(int64_t units, int threads, const Body& body) {
  constexpr int kMostShares = 256;
  constexpr int kNeighbours = 3;
  struct alignas(64) Share {
    int64_t next;
    int64_t end;
  };
  const int count = static_cast<int>(std::min<int64_t>({units, threads, kMostShares}));
  std::array<Share, kMostShares> shares;
  for (int index = 0; index < count; ++index) {
    const Range own = Range{0, units}.part(index, count);
    shares[index] = {own.begin, own.end};
  }
  parallel_for(count, count, [&](int64_t task, Worker worker) {
    const auto drain = [&](Share& share) {
      while (!worker.interrupted()) {
        const int64_t unit = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
        if (unit >= share.end) return;
        body(unit, worker);
      }
    };
    for (int step = 0; step <= std::min(kNeighbours, count - 1); ++step) {
      drain(shares[(worker.index() + step) % count]);
    }
    drain(shares[task]);  // in case its own thread never comes
  });
}

}  // namespace foveal::cpu
