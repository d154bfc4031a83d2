#pragma once

#include <algorithm>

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

}  // namespace foveal::cpu
