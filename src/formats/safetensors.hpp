#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "core/os/mapping.hpp"
#include "formats/config.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// The tensors of model.safetensors, or of the shards that its index lists, mapped in place.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& folder);

  bool has(const std::string& name) const { return entries_.contains(name); }
  /// A floating-point tensor that must have this shape.
  Tensor get(const std::string& name, std::initializer_list<int64_t> shape) const;
  /// Frees the memory of a tensor that has been copied.
  void release(const std::string& name) const;

 private:
  struct Entry {
    Config description;
    std::shared_ptr<os::Mapping> file;
    std::span<const std::byte> bytes;
  };

  void add_file(const std::filesystem::path& path);

  std::filesystem::path folder_;
  std::map<std::string, Entry> entries_;
};

}  // namespace foveal
