// A file is a header, typed metadata, a description of each tensor, and then aligned data.
#include "core/path.hpp"
#include "load/checkpoint.hpp"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "core/tensor.hpp"

namespace foveal {
namespace {

constexpr uint64_t kMaxGgufValues = 1 << 23;  // in the metadata, with each item of a list
constexpr int kMaxGgufNesting = 4;

using Json = nlohmann::json;

/// By number. Those with no format are here to be refused by name.
constexpr std::pair<std::string_view, std::optional<Format>> kTypes[] = {
    {"F32", Format::kFloat32},
    {"F16", Format::kFloat16},
    {"Q4_0", Format::kQ4_0},
    {"Q4_1", Format::kQ4_1},
    {"Q4_2", {}},
    {"Q4_3", {}},
    {"Q5_0", Format::kQ5_0},
    {"Q5_1", Format::kQ5_1},
    {"Q8_0", Format::kQ8_0},
    {"Q8_1", {}},
    {"Q2_K", Format::kQ2_K},
    {"Q3_K", Format::kQ3_K},
    {"Q4_K", Format::kQ4_K},
    {"Q5_K", Format::kQ5_K},
    {"Q6_K", Format::kQ6_K},
    {"Q8_K", {}},
    {"IQ2_XXS", Format::kIq2Xxs},
    {"IQ2_XS", Format::kIq2Xs},
    {"IQ3_XXS", Format::kIq3Xxs},
    {"IQ1_S", Format::kIq1S},
    {"IQ4_NL", Format::kIq4Nl},
    {"IQ3_S", Format::kIq3S},
    {"IQ2_S", Format::kIq2S},
    {"IQ4_XS", Format::kIq4Xs},
    {"I8", {}},
    {"I16", {}},
    {"I32", {}},
    {"I64", {}},
    {"F64", {}},
    {"IQ1_M", Format::kIq1M},
    {"BF16", Format::kBfloat16},
    {"Q4_0_4_4", {}},
    {"Q4_0_4_8", {}},
    {"Q4_0_8_8", {}},
    {"TQ1_0", Format::kTq1_0},
    {"TQ2_0", Format::kTq2_0},
    {"IQ4_NL_4_4", {}},
    {"IQ4_NL_4_8", {}},
    {"IQ4_NL_8_8", {}},
    {"MXFP4", Format::kMxfp4},
    {"NVFP4", Format::kNvfp4},
    {"Q1_0", Format::kQ1_0},
    {"Q2_0", Format::kQ2_0},
    {"F8_E4M3", Format::kFloat8E4M3}};

class Reader {
 public:
  Reader(std::span<const std::byte> file, const std::string& source)
      : file_(file), source_(source) {}

  Config read_header() {
    if (text(4) != "GGUF") refuse("is not a GGUF file; a safetensors model is given by its folder");
    const auto version = number<uint32_t>();
    if (version != 2 && version != 3) {
      refuse("has GGUF version ", version, ", but foveal reads 2 and 3, little-endian");
    }
    const uint64_t tensor_count = count(kMaxTensors, "tensors");
    const auto metadata = std::make_shared<Json>(Json::object());
    for (uint64_t keys = count_values(); keys > 0; --keys) {
      const std::string key = name();
      (*metadata)[key] = value(number<uint32_t>(), 0);
    }
    // The count is only a claim, so room is made for each tensor as it is read.
    while (placed_.size() < tensor_count) placed_.push_back(describe_tensor());
    return {metadata, source_};
  }

  Config read(StoredTensors& tensors) {
    Config config = read_header();
    const int64_t alignment = config.integer("general.alignment", 1, 1 << 30, 32);
    const auto data = file_.subspan(std::min<size_t>(round_up(place_, alignment), file_.size()));
    for (auto& [name, tensor, offset, bytes] : placed_) {
      if (offset > data.size() || bytes > data.size() - offset) {
        refuse("is truncated: ", name, " needs ", bytes, " bytes from byte ", offset,
               " of the data, which has ", data.size());
      }
      tensor.bytes = data.subspan(offset, bytes);
      if (!tensors.emplace(name, std::move(tensor)).second) refuse("repeats the tensor ", name);
    }
    return config;
  }

  bool ran_out() const { return ran_out_; }

 private:
  struct Placed {
    std::string name;
    StoredTensor tensor;
    uint64_t offset = 0;
    uint64_t bytes = 0;
  };

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(ErrorCode::kBadFile, source_, ": ", parts...);
  }

  void expect(uint64_t bytes) {
    ran_out_ = bytes > file_.size() - place_;
    if (ran_out_) {
      refuse("is truncated: its header needs ", bytes, " more bytes after byte ", place_, " of ",
             file_.size());
    }
  }

  std::string_view text(uint64_t size) {
    expect(size);
    if (place_ + size > Config::kMaxBytes)
      refuse("has a header of over ", Config::kMaxBytes, " bytes");
    return {reinterpret_cast<const char*>(file_.data()) + std::exchange(place_, place_ + size),
            size};
  }

  template <class T>
  T number() {
    T value;
    std::ranges::copy(text(sizeof(T)), reinterpret_cast<char*>(&value));
    return value;
  }

  /// Of things that take at least a byte each.
  uint64_t count(uint64_t most, std::string_view things) {
    const auto value = number<uint64_t>();
    if (value > most) refuse("has ", value, " ", things, "; the limit is ", most);
    expect(value);
    return value;
  }

  uint64_t count_values() {
    const uint64_t more = count(kMaxGgufValues, "metadata values");
    values_ += more;
    if (values_ > kMaxGgufValues) refuse("has over ", kMaxGgufValues, " metadata values");
    return more;
  }

  std::string name() { return std::string(text(count(kMaxTensorName, "bytes in a name"))); }

  Json value(uint32_t type, int depth) {
    switch (type) {
      case 0: return number<uint8_t>();
      case 1: return number<int8_t>();
      case 2: return number<uint16_t>();
      case 3: return number<int16_t>();
      case 4: return number<uint32_t>();
      case 5: return number<int32_t>();
      case 6: return number<float>();
      case 7: return number<uint8_t>() != 0;
      case 8: return text(number<uint64_t>());
      case 9: return list(depth + 1);
      case 10: return number<uint64_t>();
      case 11: return number<int64_t>();
      case 12: return number<double>();
      default: refuse("has metadata of the unknown type ", type, " before byte ", place_);
    }
  }

  Json list(int depth) {
    if (depth > kMaxGgufNesting) refuse("nests lists over ", kMaxGgufNesting, " deep");
    const auto type = number<uint32_t>();
    Json items = Json::array();
    for (uint64_t left = count_values(); left > 0; --left) items.push_back(value(type, depth));
    return items;
  }

  Placed describe_tensor() {
    Placed placed{name()};
    StoredTensor& tensor = placed.tensor;
    tensor.source = source_ + ": " + placed.name;
    const auto rank = number<uint32_t>();
    if (rank < 1 || rank > 4) tensor.refuse("has ", rank, " axes, but must have 1 to 4");
    int64_t elements = 1;
    for (uint32_t axis = 0; axis < rank; ++axis) {
      const auto size = number<int64_t>();
      if (size < 0 || __builtin_mul_overflow(elements, size, &elements) || elements >> 56 != 0) {
        tensor.refuse("has an impossible size");
      }
      tensor.shape.insert(tensor.shape.begin(), size);
    }
    const auto type = number<uint32_t>();
    tensor.type = type < std::size(kTypes) ? kTypes[type].first : std::to_string(type);
    tensor.format = type < std::size(kTypes) ? kTypes[type].second : std::nullopt;
    // DeepSeek V4's table of experts is the one tensor of integers that a model has.
    if (!tensor.format && (tensor.type != "I32" || !tensor.source.ends_with("tid2eid.weight"))) {
      std::string known;
      for (const auto& [type_name, format] : kTypes) {
        if (format) known.append(known.empty() ? "" : ", ").append(type_name);
      }
      tensor.refuse("has type ", tensor.type, ", which is not supported; foveal runs ", known);
    }
    const FormatTraits& traits = traits_of(tensor.format.value_or(Format::kFloat32));
    if (tensor.shape.back() % traits.block != 0) {
      tensor.refuse("has rows of ", tensor.shape.back(), ", but ", tensor.type, " has blocks of ",
                    traits.block);
    }
    placed.bytes = elements / traits.block * traits.block_bytes;
    placed.offset = number<uint64_t>();
    return placed;
  }

  std::span<const std::byte> file_;
  const std::string& source_;
  size_t place_ = 0;
  uint64_t values_ = 0;
  std::vector<Placed> placed_;
  bool ran_out_ = false;
};

/// As in model-00002-of-00005.gguf.
std::string split_suffix(int64_t index, int64_t count) {
  char suffix[64];
  std::snprintf(suffix, sizeof(suffix), "-%05d-of-%05d.gguf", static_cast<int>(index + 1),
                static_cast<int>(count));
  return suffix;
}

}  // namespace

Config read_gguf(std::span<const std::byte> file, const std::string& source,
                 StoredTensors& tensors) {
  return Reader(file, source).read(tensors);
}

std::optional<Config> read_gguf_header(std::span<const std::byte> start,
                                       const std::string& source) {
  Reader reader(start, source);
  try {
    return reader.read_header();
  } catch (const Error&) {
    if (reader.ran_out() && start.size() <= Config::kMaxBytes) return std::nullopt;
    throw;
  }
}

Checkpoint open_gguf(const std::filesystem::path& path) {
  std::vector<os::Mapping> files;
  StoredTensors tensors;
  const auto read = [&](const std::string& name) {
    return read_gguf(files.emplace_back(map_weights(from_utf8(name))).bytes(), name, tensors);
  };
  const std::string given = to_utf8(path);
  const Config own = read(given);
  Config metadata = own;
  if (const int64_t count = own.integer("split.count", 0, 65535, 1); count > 1) {
    const int64_t own_index = own.integer("split.no", 0, count - 1);
    const std::string suffix = split_suffix(own_index, count);
    if (!given.ends_with(suffix)) {
      own.refuse("is one of ", count, " parts, so its name must end in ", suffix);
    }
    for (int64_t index = 0; index < count; ++index) {
      if (index == own_index) continue;
      const Config part =
          read(given.substr(0, given.size() - suffix.size()) + split_suffix(index, count));
      if (index == 0) metadata = part;
    }
  }
  return {given, metadata, metadata, metadata, std::move(tensors), std::move(files)};
}

}  // namespace foveal
