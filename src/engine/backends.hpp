#pragma once

#include "core/model_backend.hpp"
#include "foveal/engine.hpp"

namespace foveal::engine {

std::unique_ptr<ModelBackend> make_backend(const EngineOptions& options, Cluster* cluster);

/// The ranks that MPI's launcher started. A process can join only once.
std::unique_ptr<Cluster> join_cluster();

}  // namespace foveal::engine
