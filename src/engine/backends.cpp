
#include "backends/backends.hpp"
#include "attention/devices.hpp"
#include "engine/loading.hpp"
#include "engine/options.hpp"

namespace foveal::engine {

std::unique_ptr<ModelBackend> make_backend(const EngineOptions& options, Cluster* cluster) {
  if (!uses_gpu(options)) return cpu::make_model_backend();
  const Device device = options.device.value_or(Device::kCpu);
  require(cluster == nullptr, "only CPUs can share a model, but the device is a GPU");
  require(!options.lock, "lock is for weights in the CPU's memory, but the device is a GPU");
  require(options.quantize != Quantization::kInt8,
          "quantize is int8, which only the CPU runs; a GPU takes q8_0, of about the same size");
#ifdef FOVEAL_WITH_CUDA
  if (device == Device::kCuda) return cuda::make_model_backend(options.deterministic);
#endif
#ifdef FOVEAL_WITH_WEBGPU
  if (device == Device::kWebGpu) return webgpu::make_model_backend(options.deterministic);
#endif
  refuse_device(device);
}

std::unique_ptr<Cluster> join_cluster() {
#ifdef FOVEAL_WITH_MPI
  return mpi::join();
#else
  fail(ErrorCode::kUnavailable,
       "several ranks were launched, but this foveal was built without FOVEAL_MPI=ON");
#endif
}

}  // namespace foveal::engine
