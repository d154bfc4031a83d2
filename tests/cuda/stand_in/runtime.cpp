// The device's memory is the host's, and its streams run at once. As on a device, waiting is an
// error while a graph is captured.
#include "backends/cuda/runtime.hpp"

#include <cstring>
#include <mutex>
#include <new>
#include <vector>

#include "core/error.hpp"
#include "core/scope_exit.hpp"
#include "streams.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kMemoryBytes = (int64_t{1} << 30) + (400 << 20);

using Graph = std::vector<std::function<void()>>;
thread_local Graph* capturing = nullptr;
int64_t replays = 0;

void wait() { require(capturing == nullptr, "the host waited during a capture"); }

std::shared_ptr<void> unfilled(int64_t bytes) {
  static constexpr std::align_val_t kAlignment{256};
  if (bytes > 4 * kMemoryBytes) fail(ErrorCode::kOutOfMemory, "the stand-in is out of memory");
  return {operator new(bytes, kAlignment), [](void* data) { operator delete(data, kAlignment); }};
}

}  // namespace

void submit(const std::function<void()>& work) {
  if (capturing != nullptr) return capturing->push_back(work);
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  work();
}

int64_t count_replays() { return replays; }

void require_device() {}
std::string device_name() { return "a stand-in on the host"; }
int64_t free_bytes() { return kMemoryBytes; }
int current_device() { return 0; }
DeviceScope::DeviceScope(int device) { require(device == earlier_, "there is one device"); }
DeviceScope::~DeviceScope() {}

std::shared_ptr<void> allocate(int64_t bytes) {
  wait();
  std::shared_ptr<void> memory = unfilled(bytes);
  std::memset(memory.get(), 0, bytes);
  return memory;
}

std::shared_ptr<void> borrow(int64_t bytes, void* /*stream*/) {
  std::shared_ptr<void> memory = unfilled(bytes);
  submit([=] { std::memset(memory.get(), 0xff, bytes); });
  return memory;
}

std::shared_ptr<void> allocate_pinned(int64_t bytes) { return allocate(bytes); }
std::shared_ptr<void> make_stream() { return std::make_shared<int>(); }

void copy_bytes(void* to, const void* from, int64_t bytes) {
  wait();
  std::memcpy(to, from, bytes);
}

void queue_copy(void* to, const void* from, int64_t bytes, void* /*stream*/) {
  copy_bytes(to, from, bytes);
}

void synchronize_device() { wait(); }
void synchronize_stream(void* /*stream*/) { wait(); }

std::shared_ptr<void> capture(void* /*stream*/, const std::function<void()>& work) {
  auto graph = std::make_shared<Graph>();
  capturing = graph.get();
  const ScopeExit ending([] { capturing = nullptr; });
  work();
  return graph;
}

void replay(void* graph, void* /*stream*/) {
  ++replays;
  for (const auto& work : *static_cast<Graph*>(graph)) submit(work);
}

}  // namespace foveal::cuda
