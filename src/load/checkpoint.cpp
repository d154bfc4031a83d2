#include "load/checkpoint.hpp"

#include <numeric>

#include "core/path.hpp"
#include "core/tensor.hpp"

namespace foveal {

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

void StoredTensor::check_shape(const std::vector<int64_t>& wanted) const {
  const auto squeezed = [](std::vector<int64_t> sizes) {
    std::erase(sizes, 1);
    return sizes;
  };
  if (squeezed(shape) != squeezed(wanted)) {
    refuse("has shape ", Shape{shape}, ", but the config implies ", Shape{wanted});
  }
}

void StoredTensor::check_bytes(int64_t needed) const {
  if (needed != std::ssize(bytes)) {
    refuse("has ", bytes.size(), " bytes, but its shape needs ", needed);
  }
}

Format StoredTensor::checked_format() const {
  if (!format) {
    refuse("has type ", type,
           " and no scales, but foveal runs F32, F16, BF16, F8_E4M3 and F8_E5M2 weights");
  }
  const FormatTraits& traits = traits_of(*format);
  check_bytes(product(shape) / traits.block * traits.block_bytes);
  return *format;
}

Checkpoint Checkpoint::open(const std::filesystem::path& path) {
  std::error_code ignored;
  const bool is_gguf = is_regular_file(path, ignored) ||
                       (path.extension() == ".gguf" && !is_directory(path, ignored));
  Checkpoint checkpoint = is_gguf ? open_gguf(path) : open_safetensors(path);
  // Otherwise a small file could ask for any amount of memory.
  int64_t unused = 0;
  for (const os::Mapping& file : checkpoint.files) unused += std::ssize(file.bytes());
  for (const auto& [name, tensor] : checkpoint.tensors) {
    unused -= std::ssize(tensor.bytes);
    if (unused < 0) tensor.refuse("is among tensors that overlap");
  }
  return checkpoint;
}

os::Mapping map_weights(const std::filesystem::path& path) {
  os::Mapping file = os::Mapping::file(path);
  const std::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.starts_with("version https://git-lfs")) {
    fail(ErrorCode::kBadFile, to_utf8(path),
         ": is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  return file;
}

}  // namespace foveal
