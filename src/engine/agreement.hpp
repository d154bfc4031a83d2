// What ranks settle before they load a model.
#pragma once

#include "core/cluster.hpp"
#include "engine/memory.hpp"
#include "load/checkpoint.hpp"

namespace foveal::engine {

/// Throws on each rank that differs from the first, and says in what.
void check_agreement(Cluster& cluster, const Checkpoint& checkpoint, const EngineOptions& options,
                     const Footprint& footprint);

/// Page numbers are common to all ranks, so all get what the poorest has room for.
void settle_memory(Cluster& cluster, MemoryPlan& plan);

}  // namespace foveal::engine
