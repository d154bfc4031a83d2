// Lets one test run on any device: FOVEAL_TEST_DEVICE is webgpu, cuda, or else the CPU.
#pragma once

#include <optional>
#include <vector>

#include "core/tensor.hpp"
#include "foveal/device.hpp"

namespace foveal::test {

Device device_under_test();

/// Copies the memory under host tensors to the device, with their strides, gaps and misalignment.
class Mirror {
 public:
  Tensor operator()(const Tensor& host);
  void replace(std::optional<Tensor>& tensor) {
    if (tensor) tensor = (*this)(*tensor);
  }
  /// Brings back what the device has changed.
  void fetch() const;

 private:
  struct Copy {
    Tensor host, device;  // bytes
    DeviceArray memory;
  };

  std::vector<Copy> copies_;
};

}  // namespace foveal::test
