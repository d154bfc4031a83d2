#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.hpp"

namespace foveal::cpu {

inline constexpr int64_t kCacheLine = 64;

/// Deals out aligned pieces of scratch memory. Given none, it only measures what is asked for.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kCacheLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  int64_t used() const { return used_; }

 private:
  std::byte* memory_;
  int64_t used_ = 0;
};

}  // namespace foveal::cpu
