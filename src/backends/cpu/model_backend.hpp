#pragma once

#include "core/model_backend.hpp"

namespace foveal::cpu {

std::unique_ptr<ModelBackend> make_model_backend();

}  // namespace foveal::cpu
