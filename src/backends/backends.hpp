// The ways into the backends. Those of a backend that was not built are not defined.
#pragma once

#include "core/device_backend.hpp"
#include "core/model_backend.hpp"

namespace foveal::cpu {
std::unique_ptr<ModelBackend> make_model_backend();
}

// On a GPU, only if `deterministic` does a token get the same bits whatever else is in its batch:
// all rows then go through the kernels for many.

namespace foveal::cuda {
DeviceBackend& backend();
void upload(const Plan& plan, const Execution& execution);  // see AttentionPlan::upload()
std::unique_ptr<ModelBackend> make_model_backend(bool deterministic);  // on the current device
}  // namespace foveal::cuda

namespace foveal::webgpu {
DeviceBackend& backend();  // opens the device
std::unique_ptr<ModelBackend> make_model_backend(bool deterministic);
}  // namespace foveal::webgpu

namespace foveal::mpi {
std::unique_ptr<Cluster> join();
}
