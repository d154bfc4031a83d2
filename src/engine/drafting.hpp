// From the option `draft` to the drafters that it names.
#pragma once

#include "engine/drafters/neural.hpp"
#include "engine/drafters/speculator.hpp"

namespace foveal::engine {

/// `run` takes a batch through `model` on all ranks. Only the first has a draft model.
Speculator make_speculator(const EngineOptions& options, const LoadedModel& model,
                           KvCacheManager& kv_cache, NeuralDrafter::Run run);

}  // namespace foveal::engine
