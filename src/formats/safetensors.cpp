// A file is the size of a JSON header (8 bytes, little-endian), that header, and then the data.
#include "formats/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/tensor.hpp"

namespace foveal {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const std::filesystem::path& path, const Parts&... parts) {
  fail(ErrorCode::kBadFile, path.string(), ": ", parts...);
}

DType dtype_of(const Config& description) {
  const std::string name = description.text("dtype");
  if (name == "F32") return DType::kFloat32;
  if (name == "F16") return DType::kFloat16;
  if (name == "BF16") return DType::kBfloat16;
  description.refuse("has type ", name, ", but foveal runs F32, F16 and BF16 weights");
}

}  // namespace

Safetensors::Safetensors(const std::filesystem::path& folder) : folder_(folder) {
  const auto single = folder / "model.safetensors";
  const auto index = folder / "model.safetensors.index.json";
  std::error_code ignored;
  if (exists(single, ignored)) {
    add_file(single);
  } else if (exists(index, ignored)) {
    const Config files = Config(index).object("weight_map");
    std::set<std::filesystem::path> shards;
    for (const std::string& name : files.keys()) shards.insert(files.text(name));
    for (const std::filesystem::path& shard : shards) {
      if (shard.has_parent_path()) files.refuse(shard, " is not in the model's own folder");
      add_file(folder / shard);
    }
  } else {
    refuse(folder, "has neither model.safetensors nor model.safetensors.index.json");
  }
}

void Safetensors::add_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<os::Mapping>(os::Mapping::file(path));
  const std::string_view text(reinterpret_cast<const char*>(file->data()), file->size());
  if (text.starts_with("version https://git-lfs")) {
    refuse(path, "is a Git LFS pointer, not the weights; run `git lfs pull`");
  }
  uint64_t header_size = 0;
  if (text.size() <= sizeof(header_size))
    refuse(path, "is truncated: it has ", text.size(), " bytes");
  std::memcpy(&header_size, text.data(), sizeof(header_size));
  const auto rest = file->bytes().subspan(sizeof(header_size));
  if (header_size > Config::kMaxBytes) refuse(path, "is not a safetensors file");
  if (header_size > rest.size()) {
    refuse(path, "is truncated: its header needs ", header_size, " bytes, but ", rest.size(),
           " follow");
  }

  const Config header(rest.first(header_size), path.string());
  const auto data = rest.subspan(header_size);
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const Config description = header.object(name);
    const std::vector<int64_t> offsets = description.integers("data_offsets");
    if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0]) {
      description.refuse("data_offsets is ", Shape{offsets}, ", but must be [begin, end]");
    }
    if (offsets[1] > std::ssize(data)) {
      refuse(path, "is truncated: ", name, " ends at byte ", offsets[1], " of the data, which has ",
             data.size());
    }
    entries_.emplace(name,
                     Entry{description, file, data.subspan(offsets[0], offsets[1] - offsets[0])});
  }
}

Tensor Safetensors::get(const std::string& name, std::initializer_list<int64_t> shape) const {
  if (!has(name)) refuse(folder_, "the weights lack the tensor ", name);
  const Entry& entry = entries_.at(name);
  const Tensor tensor(entry.bytes.data(), dtype_of(entry.description), shape);
  const std::vector<int64_t> stored = entry.description.integers("shape");
  if (!std::ranges::equal(stored, shape)) {
    entry.description.refuse("has shape ", Shape{stored}, ", but config.json implies ",
                             shape_of(tensor));
  }
  const int64_t bytes = count_elements(tensor) * size_of(tensor.dtype);
  if (bytes != std::ssize(entry.bytes)) {
    entry.description.refuse("has ", entry.bytes.size(), " bytes, but its shape needs ", bytes);
  }
  return tensor;
}

void Safetensors::release(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  entry.file->release(entry.bytes);
}

}  // namespace foveal
