#pragma once

#include "core/model_backend.hpp"
#include "foveal/engine.hpp"

namespace foveal {

std::unique_ptr<ModelBackend> make_backend(const EngineOptions& options);

}  // namespace foveal
