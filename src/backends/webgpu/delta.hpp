#pragma once

#include "core/delta_problem.hpp"

namespace foveal::webgpu {

FOVEAL_INTERNAL void apply_delta_rule(const DeltaProblem& problem);

}  // namespace foveal::webgpu
