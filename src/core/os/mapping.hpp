#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <utility>

#include "foveal/export.h"

namespace foveal::os {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

/// Owns a range of virtual memory.
class FOVEAL_INTERNAL Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  /// Zeros, committed as they are touched, in huge pages where the system offers them.
  static Mapping zeros(size_t bytes);
  /// A whole file, read-only.
  static Mapping file(const std::filesystem::path& path);

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  std::span<const std::byte> bytes() const { return bytes_; }

  /// Pages not yet touched will come from this NUMA node, while it has room.
  void prefer_node(int node) const;
  /// Takes `part`, if it is of this file, out of the process's resident memory. It stays readable.
  void release(std::span<const std::byte> part) const;
  /// Keeps a part from being swapped out, for as long as it is mapped.
  static void lock(std::span<const std::byte> part);

 private:
  Mapping(void* data, size_t size) : bytes_(static_cast<std::byte*>(data), size) {}

  std::span<std::byte> bytes_;
};

}  // namespace foveal::os
