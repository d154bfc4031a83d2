#pragma once

#include "backends/cpu/attention/kernels.hpp"

namespace foveal::cpu {

/// Runs an indexer on the threads. How its keys are divided among them changes nothing.
void select_keys(const LibraryKernels& kernels, const Plan& plan, const Selection& selection);

}  // namespace foveal::cpu
