#include "load/checkpoint.hpp"

namespace foveal {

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
    fail(ErrorCode::kBadFile, path.string(),
         ": is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  return file;
}

}  // namespace foveal
