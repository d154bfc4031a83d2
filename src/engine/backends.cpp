#include "engine/backends.hpp"

#include "attention/devices.hpp"
#include "backends/cpu/model_backend.hpp"
#include "backends/cuda/model/model_backend.hpp"
#include "backends/webgpu/model/model_backend.hpp"
#include "core/error.hpp"

namespace foveal {

std::unique_ptr<ModelBackend> make_backend(const EngineOptions& options) {
  // No kind of GPU has been measured to beat the CPU yet, so none is chosen unasked.
  const Device device = options.device.value_or(Device::kCpu);
  if (device == Device::kCpu) return cpu::make_model_backend();
  require(!options.lock, "lock is for weights in the CPU's memory, but the device is a GPU");
#ifdef FOVEAL_WITH_CUDA
  if (device == Device::kCuda) return cuda::make_model_backend(options.deterministic);
#endif
#ifdef FOVEAL_WITH_WEBGPU
  if (device == Device::kWebGpu) return webgpu::make_model_backend(options.deterministic);
#endif
  refuse_device(device);
}

}  // namespace foveal
