#pragma once

#include "formats/checkpoint.hpp"

namespace foveal {

inline constexpr uint64_t kMaxGgufValues = 1 << 23;  // in the metadata, with each item of a list
inline constexpr int kMaxGgufNesting = 4;

/// Adds the tensors of one file, each checked to lie within it, and gives its metadata.
Config read_gguf(std::span<const std::byte> file, const std::string& source,
                 StoredTensors& tensors);

/// Gives the metadata and the tensors the names that transformers has for them.
Checkpoint translate_gguf(const std::string& source, const Config& metadata,
                          StoredTensors&& tensors);

Checkpoint open_gguf(const std::filesystem::path& path);

}  // namespace foveal
