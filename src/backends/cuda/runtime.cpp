#include "backends/cuda/runtime.hpp"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.hpp"
#include "core/scope_exit.hpp"

namespace foveal::cuda {
namespace {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the caller's own next check does not find it
  fail(status == cudaErrorMemoryAllocation ? ErrorCode::kOutOfMemory : ErrorCode::kUnavailable,
       "CUDA cannot ", what, ": ", cudaGetErrorString(status));
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, current_device()), "describe the device");
  return value;
}

/// While a stream is being captured, as by PyTorch, CUDA forbids calls that are no part of one,
/// such as making a pool. Ours need not be replayed, so the thread may have them for this one's
/// lifetime.
class OutsideCapture {
 public:
  OutsideCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax a capture"); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// The default pool gives its memory back at each synchronization. This one keeps some.
cudaMemPool_t pool() {
  static std::mutex mutex;
  static std::map<int, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  const int device = current_device();
  cudaMemPool_t& known = pools[device];
  if (known != nullptr) return known;
  const OutsideCapture relaxed;
  const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                    .location = {cudaMemLocationTypeDevice, device}};
  check(cudaMemPoolCreate(&known, &properties), "make a pool of memory");
  uint64_t kept = uint64_t{512} << 20;
  check(cudaMemPoolSetAttribute(known, cudaMemPoolAttrReleaseThreshold, &kept), "set up its pool");
  return known;
}

}  // namespace

void require_device() {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    fail(ErrorCode::kUnavailable, device_name(), " has compute capability ", major,
         ", but foveal needs 8 or more");
  }
}

std::string device_name() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, current_device()), "describe the device");
  return properties.name;
}

int64_t free_bytes() {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "tell its free memory");
  return static_cast<int64_t>(free);
}

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "find a device");
  return device;
}

DeviceScope::DeviceScope(int device) {
  if (device != earlier_) check(cudaSetDevice(device), "choose a device");
}

DeviceScope::~DeviceScope() {
  int device = earlier_;
  if (cudaGetDevice(&device) == cudaSuccess && device != earlier_) cudaSetDevice(earlier_);
}

// A deleter cannot throw. What makes freeing fail is sticky, and so reaches the next checked call.

std::shared_ptr<void> allocate(int64_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, std::max<int64_t>(bytes, 1)), "allocate an array");
  std::shared_ptr<void> memory(data, cudaFree);
  check(cudaMemset(data, 0, bytes), "clear an array");
  check(cudaStreamSynchronize(nullptr), "clear an array");
  return memory;
}

std::shared_ptr<void> borrow(int64_t bytes, void* stream) {
  auto* own = static_cast<cudaStream_t>(stream);
  void* data = nullptr;
  check(cudaMallocFromPoolAsync(&data, std::max<int64_t>(bytes, 1), pool(), own),
        "allocate scratch");
  return {data, [own](void* borrowed) { cudaFreeAsync(borrowed, own); }};
}

void copy_bytes(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copy an array");
  synchronize_stream(nullptr);  // a copy from the host returns before it has arrived
}

void synchronize_device() { check(cudaDeviceSynchronize(), "finish its work"); }

std::shared_ptr<void> allocate_pinned(int64_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, std::max<int64_t>(bytes, 1)), "pin memory");
  return {data, cudaFreeHost};
}

std::shared_ptr<void> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  return {stream, cudaStreamDestroy};
}

void queue_copy(void* to, const void* from, int64_t bytes, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "copy an array");
}

void synchronize_stream(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "finish its work");
}

std::shared_ptr<void> capture(void* stream, const std::function<void()>& work) {
  auto* own = static_cast<cudaStream_t>(stream);
  cudaGraph_t graph = nullptr;
  const ScopeExit destroying([&] {
    if (graph != nullptr) cudaGraphDestroy(graph);
  });
  // Relaxed, so that a library may allocate, and other threads go on as they like.
  check(cudaStreamBeginCapture(own, cudaStreamCaptureModeRelaxed), "begin a graph");
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(own, &graph) != cudaSuccess) cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(own, &graph), "end a graph");
  cudaGraphExec_t ready = nullptr;
  check(cudaGraphInstantiate(&ready, graph, 0), "prepare a graph");
  return {ready, cudaGraphExecDestroy};
}

void replay(void* graph, void* stream) {
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), static_cast<cudaStream_t>(stream)),
        "launch a graph");
}

void launch_kernel(const void* kernel, const Grid& grid, const void* arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "this call needs ", grid.blocks, " blocks, but CUDA has ",
          INT32_MAX);
  const OutsideCapture relaxed;  // since a kernel is loaded at its first use
  if (grid.shared_bytes > 48 << 10) {
    const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    require(grid.shared_bytes <= most, "heads of this size need ", grid.shared_bytes,
            " bytes of shared memory, but this device has ", most);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
          "give a kernel its shared memory");
  }
  void* list[] = {const_cast<void*>(arguments)};
  check(cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(kThreads), list, grid.shared_bytes,
                         static_cast<cudaStream_t>(grid.stream)),
        "launch a kernel");
}

}  // namespace foveal::cuda
