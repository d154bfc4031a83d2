#pragma once

#include "load/checkpoint.hpp"

namespace foveal {

/// Adds the tensors of one file, each checked to lie within it.
void read_safetensors(std::span<const std::byte> file, const std::string& source,
                      StoredTensors& tensors);

/// config.json with model.safetensors, or with the shards that its index lists.
Checkpoint open_safetensors(const std::filesystem::path& folder);

}  // namespace foveal
