// Arrays that stay on a device other than the CPU. Calls on them return once their work is queued,
// and take effect in order.
#pragma once

#include <memory>
#include <string>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// Owns a row-major array of zeros, which its copies share.
class FOVEAL_API DeviceArray {
 public:
  DeviceArray(Device device, DType dtype, std::span<const int64_t> shape);
  DeviceArray(Device device, DType dtype, std::initializer_list<int64_t> shape)
      : DeviceArray(device, dtype, std::span(shape.begin(), shape.size())) {}

  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  std::shared_ptr<void> memory_;
};

/// To, from or within a device, with one type and shape and any strides. Host memory may be used as
/// soon as this returns.
FOVEAL_API void copy(const Tensor& from, const Tensor& to);

/// Waits for all that is queued.
FOVEAL_API void synchronize(Device device);

/// Of the adapter in use. Throws ErrorCode::kUnavailable, with the reason, if there is none.
FOVEAL_API std::string device_name(Device device);

/// foveal's WGPUDevice, on which a program makes its own buffers for tensors.
FOVEAL_API void* webgpu_device();

}  // namespace foveal
