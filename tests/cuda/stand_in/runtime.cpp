// The device's memory is the host's, and its streams run at once.
#include "backends/cuda/runtime.hpp"

#include <cstring>
#include <new>

namespace foveal::cuda {
namespace {

std::shared_ptr<void> filled(int64_t bytes, int value) {
  static constexpr std::align_val_t kAlignment{256};
  return {std::memset(operator new(bytes, kAlignment), value, bytes),
          [](void* data) { operator delete(data, kAlignment); }};
}

}  // namespace

void require_device() {}
std::string device_name() { return "a stand-in on the host"; }

std::shared_ptr<void> allocate(int64_t bytes) { return filled(bytes, 0); }
std::shared_ptr<void> borrow(int64_t bytes, void* /*stream*/) { return filled(bytes, 0xff); }

void copy_bytes(void* to, const void* from, int64_t bytes) { std::memcpy(to, from, bytes); }
void synchronize_device() {}

}  // namespace foveal::cuda
