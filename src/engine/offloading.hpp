// Decides what of a model stays on the CPU when it is to run on a GPU.
#pragma once

#include "foveal/engine.hpp"
#include "model/spec.hpp"
#include "runtime/placement.hpp"

namespace foveal::engine {

/// As ModelInfo's, and what that comes to in blocks.
struct Division {
  int64_t layers = 0, gpu_layers = 0, cpu_experts = 0;
  Offload offload;
};

/// `placement` is that of the whole model on the device of the options. `host` is null for a CPU.
Division divide_model(const ModelSpec& model, const EngineOptions& options, Placement placement,
                      ModelBackend* host);

/// What the model may take of a GPU.
Capacity capacity_within(const ModelBackend& gpu, const EngineOptions& options);

}  // namespace foveal::engine
