#pragma once

#include "core/model_backend.hpp"

namespace foveal::webgpu {

/// Routes on the device, so that a step needs no word from it. See ModelBackend::add_experts.
void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts, const Tensor& out,
                 bool deterministic);

}  // namespace foveal::webgpu
