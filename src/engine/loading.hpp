// From a model's files to an executor.
#pragma once

#include "engine/offloading.hpp"
#include "load/loader.hpp"
#include "runtime/executor.hpp"

namespace foveal::engine {

std::unique_ptr<ModelBackend> make_backend(const EngineOptions& options, Cluster* cluster);
/// The ranks that MPI's launcher started. A process can join only once.
std::unique_ptr<Cluster> join_cluster();

/// What can be told of a model without reading its matrices.
struct DryRun {
  /// The checkpoint is in transformers' terms. With a cluster, this is one rank's part.
  DryRun(const Checkpoint& checkpoint, const EngineOptions& options, Cluster* cluster = nullptr);

  /// For a draft model or a vision tower, which gets the GPU only if the whole model did.
  EngineOptions beside(EngineOptions options) const;

  std::unique_ptr<ModelBackend> gpu, cpu;
  std::optional<Checkpoint> assistant;  // until it is loaded
  ModelSpec model;
  Division division;
  Placement placement;
  Footprint footprint;
  ModelInfo info;  // with the longest context that the model can take
};

Loader loader_of(const Checkpoint& checkpoint, Quantization quantize);
/// `lora` is as in EngineOptions.
Checkpoint open_model(const std::filesystem::path& path, std::string_view lora = {});

/// Of several ranks, each loads one.
struct LoadedModel : DryRun {
  LoadedModel(Checkpoint checkpoint, const EngineOptions& options, Cluster* cluster = nullptr);

  MemoryPlan memory;
  Executor executor;
  std::vector<os::Mapping> files;  // while experts are read from them
  uint64_t digest = 0;             // of the checkpoint, if there is a cache_dir
};

}  // namespace foveal::engine
