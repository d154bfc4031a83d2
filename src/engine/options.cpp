#include "engine/options.hpp"

#include <algorithm>
#include <charconv>

#include "core/dtype.hpp"
#include "core/error.hpp"
#include "core/path.hpp"

namespace foveal::engine {
namespace {

enum Scope { kOwn, kAllRanks };

template <class Options, class Visitor>
void for_each_option(Options& options, const Visitor& visit) {
  visit("device", options.device, kOwn);
  visit("quantize", options.quantize, kAllRanks);
  visit("kv_dtype", options.kv_dtype, kAllRanks);
  visit("context", options.context, kAllRanks);
  visit("cache_bytes", options.cache_bytes, kOwn);
  visit("ring", options.ring, kAllRanks);
  visit("keep", options.keep, kAllRanks);
  visit("deterministic", options.deterministic, kAllRanks);
  visit("lock", options.lock, kOwn);
  visit("draft", options.draft, kOwn);
  visit("lora", options.lora, kOwn);  // its tensors are compared with the model's
  visit("cache_dir", options.cache_dir, kOwn);
  visit("cache_dir_bytes", options.cache_dir_bytes, kOwn);
  visit("mmproj", options.mmproj, kOwn);
  visit("gpu_layers", options.gpu_layers, kOwn);
  visit("cpu_experts", options.cpu_experts, kOwn);
  visit("gpu_bytes", options.gpu_bytes, kOwn);
}

/// Reads a text as the type of the option that it is for.
struct Parser {
  std::string_view name, text;

  void operator()(std::string& value) const { value = text; }
  void operator()(int64_t& value) const {
    const char* end = std::to_address(text.end());
    const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, value);
    if (stop != end || error != std::errc()) refuse(ErrorCode::kUnsupportedType, "an integer");
  }
  void operator()(bool& value) const {
    constexpr std::string_view kWords[] = {"false", "true", "0", "1"};
    value = index_in(kWords, "true or false") % 2 == 1;
  }
  void operator()(Quantization& value) const {
    constexpr std::string_view kWords[] = {"", "q8_0", "q4_k", "int8"};
    value = static_cast<Quantization>(index_in(kWords, "int8, q8_0 or q4_k"));
  }
  void operator()(DType& value) const {
    const auto* found = std::ranges::find(kDTypeNames, text);
    if (found == std::end(kDTypeNames)) {
      fail(ErrorCode::kUnsupportedType, name, " is ", text, ", but must be ", kKvTypes);
    }
    value = static_cast<DType>(found - kDTypeNames);
  }
  void operator()(Device& value) const {
    value = static_cast<Device>(index_in(kDeviceNames, "auto, cpu, cuda or webgpu"));
  }
  template <class Value>
  void operator()(std::optional<Value>& value) const {
    value.reset();
    if (!text.empty() && text != "auto") (*this)(value.emplace());
  }

  int64_t index_in(std::span<const std::string_view> words, const char* needed) const {
    const auto same = [](unsigned char own, char word) { return std::tolower(own) == word; };
    for (const std::string_view& word : words) {
      if (std::ranges::equal(text, word, same)) return &word - words.data();
    }
    refuse(ErrorCode::kInvalidArgument, needed);
  }
  [[noreturn]] void refuse(ErrorCode code, const char* needed) const {
    fail(code, name, " is '", text, "', but must be ", needed);
  }

  static constexpr const char* kKvTypes = "float32, float16, bfloat16, int8 or int4";
};

std::string text_of(const std::string& value) { return value; }
std::string text_of(auto value) { return std::to_string(static_cast<int64_t>(value)); }
template <class Value>
std::string text_of(std::optional<Value> value) {
  return value ? text_of(*value) : "";
}

}  // namespace

void set_option(EngineOptions& options, std::string_view name, std::string_view text) {
  bool known = false;
  for_each_option(options, [&](std::string_view own, auto& value, Scope) {
    if (own == name) Parser{name, text}(value);
    known |= own == name;
  });
  require(known, "'", name, "' is not an option of the engine");
}

DraftKind draft_kind(const EngineOptions& options) {
  constexpr std::string_view kWords[] = {"auto", "ngram", "mtp", "none"};
  if (options.draft.empty()) return DraftKind::kNone;
  return static_cast<DraftKind>(std::ranges::find(kWords, options.draft) - kWords);
}

/// No kind of GPU has been measured to beat the CPU yet, so none is chosen unasked.
bool uses_gpu(const EngineOptions& options) {
  return options.device.value_or(Device::kCpu) != Device::kCpu && options.gpu_layers != 0;
}

void check_options(const EngineOptions& options) {
  const DType dtype = options.kv_dtype.value_or(DType::kFloat32);
  require(dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBfloat16 ||
              is_quantized(dtype),
          "kv_dtype is ", dtype, ", but must be ", Parser::kKvTypes);
  require(options.quantize >= Quantization::kNone && options.quantize <= Quantization::kInt8,
          "quantize is ", static_cast<int>(options.quantize), ", which names no quantization");
  require(options.context.value_or(1) > 0, "context is ", options.context.value_or(1),
          ", but must be 1 or more");
  require(options.cache_dir_bytes.value_or(1) > 0, "cache_dir_bytes is ",
          options.cache_dir_bytes.value_or(1), ", but must be 1 or more");
  require(options.gpu_bytes.value_or(1) > 0, "gpu_bytes is ", options.gpu_bytes.value_or(1),
          ", but must be 1 or more");
  for (const auto& [name, layers] :
       {std::pair{"gpu_layers", options.gpu_layers}, {"cpu_experts", options.cpu_experts}}) {
    require(layers.value_or(0) >= -1, name, " is ", layers.value_or(0),
            ", but must be a number of layers, or -1 for all");
  }
  require(options.gpu_layers.value_or(0) == 0 || uses_gpu(options),
          "gpu_layers needs a GPU, but the device is the CPU; choose cuda or webgpu");
  std::error_code ignored;
  require(draft_kind(options) != DraftKind::kModel || exists(from_utf8(options.draft), ignored),
          "draft is '", options.draft, "', but must be auto, ngram, mtp, none or a model");
  if (!options.ring) return;
  require(*options.ring > 0, "ring is ", *options.ring, ", but must be 1 or more");
  require(options.keep >= 0 && options.keep < *options.ring, "keep is ", options.keep,
          ", but must be from 0 to one less than the ring, ", *options.ring);
}

std::vector<std::pair<std::string_view, std::string>> common_options(const EngineOptions& options) {
  std::vector<std::pair<std::string_view, std::string>> common;
  for_each_option(options, [&](std::string_view name, const auto& value, Scope scope) {
    if (scope == kAllRanks) common.emplace_back(name, text_of(value));
  });
  return common;
}

}  // namespace foveal::engine
