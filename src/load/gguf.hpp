#pragma once

#include "load/checkpoint.hpp"

namespace foveal {

inline constexpr uint64_t kMaxGgufValues = 1 << 23;  // in the metadata, with each item of a list
inline constexpr int kMaxGgufNesting = 4;

/// Adds the tensors of one file, each checked to lie within it, and gives its metadata.
Config read_gguf(std::span<const std::byte> file, const std::string& source,
                 StoredTensors& tensors);

/// With the file's own names, and its metadata in place of the configs.
Checkpoint open_gguf(const std::filesystem::path& path);

}  // namespace foveal
