// A model's files, mapped in place.
#pragma once

#include <map>

#include "core/os/mapping.hpp"
#include "formats/stored_matrix.hpp"
#include "load/config.hpp"

namespace foveal {

inline constexpr size_t kMaxTensors = 1 << 20;  // in one file
inline constexpr size_t kMaxTensorName = 1024;

int64_t product(std::span<const int64_t> sizes);

struct StoredTensor {
  std::string source;            // its file, and its name there
  std::string type;              // as the file calls it
  std::optional<Format> format;  // if it is one of weights
  std::vector<int64_t> shape;    // outermost first
  std::span<const std::byte> bytes;
  bool of_adapter = false;
  float factor = 1;  // of an adapter's second matrix

  /// Axes of size 1 do not count, since GGUF files may drop them and MLX moves them.
  void check_shape(const std::vector<int64_t>& wanted) const;
  void check_bytes(int64_t needed) const;
  /// Also checks its bytes, so its shape must have been checked.
  Format checked_format() const;

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorCode::kBadFile, source, ": ", parts...);
  }
};
using StoredTensors = std::map<std::string, StoredTensor>;
using Renames = std::vector<std::pair<std::string_view, std::string_view>>;

struct Checkpoint {
  /// A folder with config.json and safetensors, or a GGUF file, which may be any part of a split.
  static Checkpoint open(const std::filesystem::path& path);

  /// Frees the memory of bytes that have been copied.
  void release(std::span<const std::byte> bytes) const {
    for (const os::Mapping& file : files) file.release(bytes);
  }

  std::string source;
  Config config;
  Config generation;               // as generation_config.json
  std::optional<Config> metadata;  // of a GGUF file
  StoredTensors tensors;
  std::vector<os::Mapping> files;
  std::vector<std::vector<std::byte>> rewritten;  // small tensors that are not as in their files
};

// Each adds the tensors of one file, checked to lie within it. GGUF's gives its metadata.
Config read_gguf(std::span<const std::byte> file, const std::string& source,
                 StoredTensors& tensors);
void read_safetensors(std::span<const std::byte> file, const std::string& source,
                      StoredTensors& tensors);

/// The metadata, from the first bytes of a file, or nothing if its header is longer than those.
/// Refuses a type of tensor that foveal cannot run.
std::optional<Config> read_gguf_header(std::span<const std::byte> start, const std::string& source);

/// With the file's own names, and its metadata in place of the configs.
Checkpoint open_gguf(const std::filesystem::path& path);
Checkpoint open_safetensors(const std::filesystem::path& folder);

/// A model that also sees images keeps its text model under a prefix, which this takes off.
std::string text_model_name(const std::string& name);

/// Whether a tensor of such a model is of its vision tower, or of the projector that follows.
bool is_of_vision(std::string_view name);

/// Refuses the little text file that a clone leaves in place of a large one.
os::Mapping map_weights(const std::filesystem::path& path);

}  // namespace foveal
