// Divides the free memory between weights and KV cache.
#pragma once

#include "foveal/engine.hpp"
#include "runtime/footprint.hpp"
#include "runtime/placement.hpp"

namespace foveal::engine {

/// With a ring, sequences are as long as anyone can wait for.
inline constexpr int64_t kEndless = int64_t{1} << 40;

/// `longest` is the most tokens that the model can take.
MemoryPlan plan_memory(const Footprint& footprint, const EngineOptions& options, int64_t longest,
                       const Capacity& capacity);
/// For a model on a GPU, of which some is offloaded.
MemoryPlan plan_memory(const Footprint& footprint, const EngineOptions& options, int64_t longest,
                       const Capacity& device, const Capacity& host);

}  // namespace foveal::engine
