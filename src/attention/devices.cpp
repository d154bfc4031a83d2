#include "attention/devices.hpp"

#include "attention/checks.hpp"
#include "backends/backends.hpp"
#include "backends/cpu/attention_backend.hpp"
#include "backends/cuda/runtime.hpp"
#include "foveal/device.hpp"

namespace foveal {
namespace {

constexpr DType kDeviceTypes[] = {DType::kFloat32,    DType::kFloat16,    DType::kBfloat16,
                                  DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kBool,
                                  DType::kUint8,      DType::kInt32};

}  // namespace

void refuse_device(Device device) {
  fail(ErrorCode::kUnavailable, "this build of foveal does not run on device ", device,
       device == Device::kCuda ? ": build it with FOVEAL_CUDA=ON" : "");
}

DeviceBackend& device_backend(Device device) {
  require(device != Device::kCpu, "device is cpu, but must be a GPU");
#ifdef FOVEAL_WITH_CUDA
  if (device == Device::kCuda) return cuda::backend();
#endif
#ifdef FOVEAL_WITH_WEBGPU
  if (device == Device::kWebGpu) return webgpu::backend();
#endif
  refuse_device(device);
}

AttentionBackend& backend_for(Device device) {
  if (device == Device::kCpu) return cpu::attention_backend();
  return device_backend(device);
}

void upload_plan([[maybe_unused]] const Plan& plan, [[maybe_unused]] const Execution& execution) {
#ifdef FOVEAL_WITH_CUDA
  cuda::upload(plan, execution);
#else
  refuse_device(Device::kCuda);
#endif
}

int current_cuda_device() {
#ifdef FOVEAL_WITH_CUDA
  return cuda::current_device();
#else
  refuse_device(Device::kCuda);
#endif
}

DeviceArray::DeviceArray(Device device, DType dtype, std::span<const int64_t> shape) {
  const Tensor wanted(this, dtype, shape);
  Argument("the array", wanted).holds(kDeviceTypes, Device::kCpu);
  const Array array = device_backend(device).allocate(dtype, shape);
  tensor_ = Tensor(array);
  memory_ = array.memory;
}

void copy(const Tensor& from, const Tensor& to) {
  const Device device = from.device == Device::kCpu ? to.device : from.device;
  const Argument source = Argument("the source", from).holds(kDeviceTypes, from.device);
  Argument("the destination", to)
      .holds({&from.dtype, 1}, to.device == Device::kCpu ? Device::kCpu : device)
      .has_shape(shape_of(from).sizes, "that of the source")
      .is_same_as_or_apart_from(source);
  device_backend(device).copy(from, to);
}

void synchronize(Device device) {
  if (device != Device::kCpu) device_backend(device).synchronize();
}

std::string device_name(Device device) {
  return device == Device::kCpu ? std::string(instruction_set()) : device_backend(device).name();
}

void* webgpu_device() { return device_backend(Device::kWebGpu).handle(); }

}  // namespace foveal
