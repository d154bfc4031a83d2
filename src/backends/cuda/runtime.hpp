// The calls to CUDA's runtime, each checked. They act on the calling thread's current device.
#pragma once

#include <cstdint>
#include <functional>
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
int64_t free_bytes();

int current_device();
/// Makes a device the thread's current one for its lifetime.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int earlier_ = current_device();
};

/// Zeros.
std::shared_ptr<void> allocate(int64_t bytes);
/// Taken and given back in the order of the stream, so that neither waits and a graph can hold
/// both.
std::shared_ptr<void> borrow(int64_t bytes, void* stream);

/// Between the host and the device, after the work on blocking streams.
void copy_bytes(void* to, const void* from, int64_t bytes);
void synchronize_device();

/// Memory of the host that the device reaches directly.
std::shared_ptr<void> allocate_pinned(int64_t bytes);
/// One that does not wait for the default stream.
std::shared_ptr<void> make_stream();
/// Memory of the host that is not pinned may change as soon as this returns.
void queue_copy(void* to, const void* from, int64_t bytes, void* stream);
void synchronize_stream(void* stream);

/// A graph of what `work` would have queued on the stream.
std::shared_ptr<void> capture(void* stream, const std::function<void()>& work);
void replay(void* graph, void* stream);

void launch_kernel(const void* kernel, const Grid& grid, const void* arguments);

}  // namespace foveal::cuda
