// One file of the prompt cache on disk. In version 1 it is, little-endian:
//   "foveal-p", the version (u32), the pool (u32), the fingerprint, the count of tokens and that of
//   words (u64 each), the tokens (i32), the words, and a checksum (u64).
// The checksum is XXH64 of the header, the tokens and the words, each seeded with the one before.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace foveal::engine {

struct DiskEntry {
  /// In place of a pool: the words are an image's embeddings, and the tokens the bytes of its salt.
  static constexpr uint32_t kEmbeddings = UINT32_MAX;

  uint64_t fingerprint = 0;  // of the weights, the settings and the arithmetic
  uint32_t pool = 0;
  /// All, up to the page's end. With them it can be computed again under another fingerprint.
  /// Then for each image that begins among them: -1 - its first token's index, and its salt's
  /// bytes.
  std::vector<int32_t> tokens;
  std::vector<float> words;  // of the page, as the backend lays them out

  int64_t bytes() const { return 4 * (std::ssize(tokens) + std::ssize(words)); }
};

/// Nothing, if the file is absent, damaged or of a later version.
std::optional<DiskEntry> read_entry(const std::filesystem::path& path);
/// Only its owner can read it. If this fails, it may leave a part.
bool write_entry(const DiskEntry& entry, const std::filesystem::path& path);

}  // namespace foveal::engine
