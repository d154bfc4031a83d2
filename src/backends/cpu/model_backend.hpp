#pragma once

#include "core/model_backend.hpp"

namespace foveal::cpu {

std::unique_ptr<ModelBackend> make_model_backend(Cluster* cluster = nullptr,
                                                 bool deterministic = false);

}  // namespace foveal::cpu
