#pragma once

#include "formats/config.hpp"
#include "foveal/engine.hpp"

namespace foveal {

/// Fills in the sampling and end tokens that a model's config and generation_config.json give.
void read_defaults(const std::filesystem::path& folder, const Config& config, ModelInfo& info);

}  // namespace foveal
