#pragma once

#include "backends/cpu/arena.hpp"
#include "core/os/mapping.hpp"

namespace foveal::cpu {

/// Memory that an op keeps from call to call, so that only its largest calls allocate.
class ScratchMemory {
 public:
  /// What it held before may be lost.
  template <class T = std::byte>
  T* reserve(int64_t count) {
    const int64_t bytes = count * int64_t{sizeof(T)};
    if (bytes > static_cast<int64_t>(mapping_.size())) {
      mapping_ = {};
      mapping_ = os::Mapping::zeros(round_up(bytes + bytes / 4, os::kHugePage));
    }
    return reinterpret_cast<T*>(mapping_.data());
  }

 private:
  os::Mapping mapping_;
};

}  // namespace foveal::cpu
