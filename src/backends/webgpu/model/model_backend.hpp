#pragma once

#include "core/model_backend.hpp"

namespace foveal::webgpu {

/// Only if `deterministic` does a token get the same bits whatever else is in its step: all rows
/// then go through the kernels for many.
std::unique_ptr<ModelBackend> make_model_backend(bool deterministic);

}  // namespace foveal::webgpu
