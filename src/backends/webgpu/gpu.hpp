#pragma once

#include "backends/webgpu/api.hpp"
#include "core/tensor.hpp"

namespace foveal::webgpu {

/// The process's one device, on the fastest adapter. FOVEAL_WEBGPU=baseline opens it with no
/// optional feature and the default limits, and checks each access of a shader.
class FOVEAL_INTERNAL Gpu {
 public:
  /// Throws unless there is a device and it still works.
  static Gpu& get();

  /// Throws what the calling thread's calls have reported since the last check. wgpu-native aborts
  /// if it is given work that has an error, so this comes before each submission.
  static void check();

  std::shared_ptr<WGPUBufferImpl> create_buffer(int64_t bytes, WGPUBufferUsage usage) const;
  /// Zeros.
  Array allocate(DType dtype, std::span<const int64_t> shape) const;

  WGPUDevice device = nullptr;
  WGPUQueue queue = nullptr;
  std::string name;
  bool has_subgroups = false;
  bool has_float16 = false;
  bool has_byte_dots = false;
  bool checks_bounds = false;
  int64_t buffer_bytes = 0;
  int64_t binding_bytes = 0;
  int64_t workgroup_bytes = 0;
  int64_t axis_groups = 0;  // workgroups along one axis of a dispatch
  /// In one submission: a fraction of a second on a small GPU, whose driver resets it after a few.
  double most_multiplies = 5e10;

 private:
  Gpu();
};

/// Of a binding's offset, on every adapter.
inline constexpr int64_t kBindingAlignment = 256;

inline WGPUBuffer buffer_of(const Tensor& tensor) { return static_cast<WGPUBuffer>(tensor.data); }

}  // namespace foveal::webgpu
