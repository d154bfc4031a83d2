#pragma once

#include "formats/checkpoint.hpp"
#include "foveal/engine.hpp"

namespace foveal {

/// Fills in the sampling and end tokens that a model's config and generation_config.json give.
void read_defaults(const Checkpoint& checkpoint, ModelInfo& info);

}  // namespace foveal
