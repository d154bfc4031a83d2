#pragma once

#include "core/model_backend.hpp"

namespace foveal::cuda {

/// On the calling thread's current device.
std::unique_ptr<ModelBackend> make_model_backend(bool deterministic);

}  // namespace foveal::cuda
