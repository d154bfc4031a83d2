#pragma once

#include <utility>

#include "core/arithmetic.hpp"
#include "core/os/mapping.hpp"

namespace foveal::cpu {

/// Lends the calling thread's own workspace. It is taken out while in use, so that a signal
/// handler that calls back in gets another.
class OwnWorkspace {
 public:
  explicit OwnWorkspace(size_t bytes) : mapping_(std::move(kept)) {
    if (mapping_.size() < bytes) {
      // Whole huge pages, over which the cache's sets fill evenly.
      mapping_ = os::Mapping::zeros(round_up(static_cast<int64_t>(bytes), os::kHugePage));
    }
  }
  ~OwnWorkspace() { kept = std::move(mapping_); }

  std::byte* data() const { return mapping_.data(); }

 private:
  static inline thread_local os::Mapping kept;
  os::Mapping mapping_;
};

}  // namespace foveal::cpu
