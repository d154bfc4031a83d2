#pragma once

#include "core/device_backend.hpp"

namespace foveal {

AttentionBackend& backend_for(Device device);
/// Not for the CPU.
DeviceBackend& device_backend(Device device);

void upload_plan(const Plan& plan, const Execution& execution);

/// The index of the one on which this thread's calls to CUDA act.
int current_cuda_device();

[[noreturn]] FOVEAL_INTERNAL void refuse_device(Device device);

}  // namespace foveal
