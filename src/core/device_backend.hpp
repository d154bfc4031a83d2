#pragma once

#include <string>

#include "core/attention_backend.hpp"

namespace foveal {

/// A device with memory of its own. Its ops return once they are queued.
class DeviceBackend : public AttentionBackend {
 public:
  virtual std::string name() const = 0;
  /// What its own API calls the device.
  virtual void* handle() const = 0;
  /// Zeros.
  virtual Array allocate(DType dtype, std::span<const int64_t> shape) = 0;
  /// For one call, with any contents.
  virtual Array scratch(DType dtype, std::span<const int64_t> shape,
                        const Execution& /*execution*/) {
    return allocate(dtype, shape);
  }
  /// One of them may be on the host.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  virtual void synchronize() = 0;
};

}  // namespace foveal
