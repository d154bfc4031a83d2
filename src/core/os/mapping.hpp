#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <utility>

#include "foveal/export.h"

namespace foveal::os {

inline constexpr int64_t kHugePage = int64_t{2} << 20;

/// Owns a range of virtual memory.
class FOVEAL_INTERNAL Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    std::swap(committed_, other.committed_);
    return *this;
  }
  ~Mapping();

  /// Zeros, which become resident as they are touched: in huge pages where the system offers them,
  /// and in the NUMA node while it has room.
  static Mapping zeros(size_t bytes, std::optional<int> node = {});
  /// Likewise, but only their addresses, until they are committed.
  static Mapping reserve(size_t bytes, std::optional<int> node = {});
  /// A whole file, read-only.
  static Mapping file(const std::filesystem::path& path);

  std::byte* data() const { return bytes_.data(); }
  size_t size() const { return bytes_.size(); }
  std::span<const std::byte> bytes() const { return bytes_; }

  /// Makes the first so many reserved bytes usable.
  void commit(size_t bytes);
  /// Takes `part`, if it is of this file, out of the process's resident memory. It stays readable.
  void release(std::span<const std::byte> part) const;
  /// Keeps a part from being swapped out, for as long as it is mapped.
  static void lock(std::span<const std::byte> part);

 private:
  Mapping(void* data, size_t size) : bytes_(static_cast<std::byte*>(data), size) {}

  static bool make_writable(std::span<std::byte> part);
  static void evict(std::span<std::byte> part);

  std::span<std::byte> bytes_;
  size_t committed_ = 0;
};

}  // namespace foveal::os
