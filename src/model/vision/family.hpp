// Each family of vision towers is one file here, which ends by registering itself.
#pragma once

#include "load/loader.hpp"
#include "model/vision/spec.hpp"

namespace foveal::engine {

struct VisionFamily {
  std::vector<std::string_view> model_types;  // of the whole model, as config.json has them
  VisionSpec (*build)(const Config& given, Loader& loader);
  Renames projector_types;  // of mmproj files, to their model types
};

struct RegisteredVisionFamily {
  explicit RegisteredVisionFamily(VisionFamily family);
};

/// The files of a vision tower, and what they say.
struct VisionModel {
  /// `path` is the model's folder, or an mmproj file.
  VisionModel(const std::filesystem::path& path, std::optional<Format> quantize);
  VisionModel(const VisionModel&) = delete;
  VisionModel& operator=(const VisionModel&) = delete;

  Checkpoint checkpoint;
  Config processor;  // as preprocessor_config.json
  Loader loader;     // which may hold some of the matrices
  VisionSpec spec;
};

}  // namespace foveal::engine
