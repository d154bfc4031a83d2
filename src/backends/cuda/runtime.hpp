// The calls to CUDA's runtime, each checked. They act on the calling thread's current device.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace foveal::cuda {

inline constexpr int kThreads = 128;  // in every block
inline constexpr int kWarps = kThreads / 32;

struct Grid {
  int64_t blocks = 0;
  void* stream = nullptr;
  int64_t shared_bytes = 0;
};

/// Throws unless there is a driver, and a device of compute capability 8.0 or more.
void require_device();
std::string device_name();

/// Zeros.
std::shared_ptr<void> allocate(int64_t bytes);
/// Taken and given back in the order of the stream, so that neither waits and a graph can hold
/// both.
std::shared_ptr<void> borrow(int64_t bytes, void* stream);

/// Between the host and the device, after the work on blocking streams.
void copy_bytes(void* to, const void* from, int64_t bytes);
void synchronize_device();

void launch_kernel(const void* kernel, const Grid& grid, const void* arguments);

}  // namespace foveal::cuda
