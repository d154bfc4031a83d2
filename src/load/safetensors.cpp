// A file is the size of a JSON header (8 bytes, little-endian), that header, and then the data.
#include "core/path.hpp"
#include "load/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/tensor.hpp"

namespace foveal {
namespace {

std::optional<Format> format_named(std::string_view type) {
  constexpr std::string_view kTypes[] = {"F32", "F16", "BF16", "F8_E4M3", "F8_E5M2"};
  for (size_t index = 0; index < std::size(kTypes); ++index) {
    if (kTypes[index] == type) return static_cast<Format>(index);
  }
  return std::nullopt;
}

std::set<std::filesystem::path> weight_files(const std::filesystem::path& folder) {
  const auto index = folder / "model.safetensors.index.json";
  std::error_code ignored;
  if (exists(folder / "model.safetensors", ignored)) return {"model.safetensors"};
  if (!exists(index, ignored)) {
    fail(ErrorCode::kBadFile, to_utf8(folder),
         ": has neither model.safetensors nor model.safetensors.index.json");
  }
  const Config files = Config(index).object("weight_map");
  std::set<std::filesystem::path> shards;
  for (const std::string& name : files.keys()) shards.insert(from_utf8(files.text(name)));
  for (const std::filesystem::path& shard : shards) {
    if (shard.has_parent_path())
      files.refuse('"', to_utf8(shard), "\" is not in the model's own folder");
  }
  return shards;
}

}  // namespace

std::string text_model_name(const std::string& name) {
  constexpr std::string_view kOuter = "language_model.";
  for (const std::string_view inner : {"model.language_model.", "model.text_model."}) {
    if (name.starts_with(inner)) return "model." + name.substr(inner.size());
  }
  return name.starts_with(kOuter) ? name.substr(kOuter.size()) : name;
}

bool is_of_vision(std::string_view name) {
  constexpr std::array kParts{"vision", "visual", "multi_modal_projector", "connector."};
  return std::ranges::any_of(kParts, [&](auto part) { return name.find(part) != name.npos; });
}

void read_safetensors(std::span<const std::byte> file, const std::string& source,
                      StoredTensors& tensors) {
  const auto refuse = [&](const auto&... parts) {
    fail(ErrorCode::kBadFile, source, ": ", parts...);
  };
  uint64_t header_size = 0;
  if (file.size() <= sizeof(header_size)) refuse("is truncated: it has ", file.size(), " bytes");
  std::memcpy(&header_size, file.data(), sizeof(header_size));
  const auto rest = file.subspan(sizeof(header_size));
  if (header_size > Config::kMaxBytes) refuse("is not a safetensors file");
  if (header_size > rest.size()) {
    refuse("is truncated: its header needs ", header_size, " bytes, but ", rest.size(), " follow");
  }

  const Config header(rest.first(header_size), source);
  const auto data = rest.subspan(header_size);
  const std::vector<std::string> names = header.keys();
  if (names.size() > kMaxTensors) refuse("has over ", kMaxTensors, " tensors");
  for (const std::string& name : names) {
    if (name == "__metadata__") continue;
    if (name.size() > kMaxTensorName) refuse("has a name of over ", kMaxTensorName, " bytes");
    const Config description = header.object(name);
    const std::vector<int64_t> offsets = description.integers("data_offsets");
    if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0]) {
      description.refuse("data_offsets is ", Shape{offsets}, ", but must be [begin, end]");
    }
    if (offsets[1] > std::ssize(data)) {
      refuse("is truncated: ", name, " ends at byte ", offsets[1], " of the data, which has ",
             data.size());
    }
    const std::string type = description.text("dtype");
    const std::vector<int64_t> shape = description.integers("shape");
    for (const int64_t size : shape) {
      if (size < 0 || size >> 48 != 0) description.refuse("has an impossible size");
    }
    tensors.emplace(
        text_model_name(name),
        StoredTensor{std::string(source).append(": ").append(name), type, format_named(type), shape,
                     data.subspan(offsets[0], offsets[1] - offsets[0])});
  }
}

Checkpoint open_safetensors(const std::filesystem::path& folder) {
  const Config config(folder / "config.json");
  const auto generation = folder / "generation_config.json";
  std::error_code ignored;
  Checkpoint checkpoint{to_utf8(folder), config,
                        exists(generation, ignored) ? Config(generation) : config};
  for (const std::filesystem::path& name : weight_files(folder)) {
    const os::Mapping& file = checkpoint.files.emplace_back(map_weights(folder / name));
    read_safetensors(file.bytes(), to_utf8(folder / name), checkpoint.tensors);
  }
  return checkpoint;
}

}  // namespace foveal
