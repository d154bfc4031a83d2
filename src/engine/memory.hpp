// Divides the free memory between weights and cache.
#pragma once

#include "foveal/engine.hpp"
#include "model/footprint.hpp"

namespace foveal {

/// With a ring, sequences are as long as anyone can wait for.
inline constexpr int64_t kEndless = int64_t{1} << 40;

struct MemoryPlan {
  bool experts_mapped = false;
  int64_t context = 0;
  std::vector<int64_t> pages;  // of each pool
};

/// `longest` is the most tokens that the model can take.
MemoryPlan plan_memory(const Footprint& footprint, const EngineOptions& options, int64_t longest,
                       const Capacity& capacity);

}  // namespace foveal
