#pragma once

#include "core/problem.hpp"

namespace foveal::cuda {

/// Queues attention, in waves of tokens whose states fit in scratch.
void attend(const Plan& plan, const Problem& problem, void* stream);

}  // namespace foveal::cuda
