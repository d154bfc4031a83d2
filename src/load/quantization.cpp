#include "load/quantization.hpp"

#include <algorithm>
#include <bit>

#include "formats/format.hpp"

namespace foveal {
namespace {

/// In lower case. If the key is absent, it is the first of those that are `known`.
std::string one_of(const Config& settings, const std::string& key,
                   std::initializer_list<std::string_view> known) {
  const std::string given = settings.text(key, std::string(*known.begin()));
  std::string value = given;
  for (char& letter : value) letter = static_cast<char>(std::tolower(uint8_t(letter)));
  if (std::ranges::count(known, value) > 0) return value;
  std::string list;
  for (const std::string_view each : known) list.append(list.empty() ? "" : ", ").append(each);
  settings.refuse("the quantization's ", key, " '", given, "' is not supported; foveal reads ",
                  list);
}

void check_integers(const Config& settings, const std::string& bits_key) {
  const int64_t bits = settings.integer(bits_key, 1, 64, 4);
  if (bits != 4 && bits != 8) {
    settings.refuse(bits_key, " is ", bits, ", but foveal reads safetensors of 4 and 8 bits");
  }
  const int64_t group = settings.integer("group_size", -1, INT32_MAX, -1);
  if (group != -1 && (group < 32 || !std::has_single_bit<uint64_t>(group))) {
    settings.refuse("group_size is ", group, ", but must be -1 or a power of two from 32 up");
  }
}

void check_float8_blocks(const Config& settings, const std::string& key) {
  const std::vector<int64_t> sizes = settings.integers(key);
  if (!sizes.empty() && sizes != std::vector{kFloat8Block, kFloat8Block}) {
    settings.refuse(key, " must be [128, 128]");
  }
}

void check_compressed_tensors(const Config& settings) {
  one_of(settings, "format",
         {"dense", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
          "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"});
  if (settings.has("sparsity_config"))
    one_of(settings.object("sparsity_config"), "format", {"dense"});
  if (settings.has("transform_config") && !settings.object("transform_config").keys().empty()) {
    settings.refuse("transform_config is not supported: foveal does not rotate activations");
  }
  if (!settings.has("config_groups")) return;
  const Config groups = settings.object("config_groups");
  for (const std::string& name : groups.keys()) {
    if (!groups.object(name).has("weights")) continue;
    const Config weights = groups.object(name).object("weights");
    if (one_of(weights, "type", {"int", "float"}) == "int") check_integers(weights, "num_bits");
    check_float8_blocks(weights, "block_structure");
  }
}

}  // namespace

Packing read_packing(const Config& config) {
  const std::string key =
      config.has("quantization_config") ? "quantization_config" : "quantization";
  if (!config.has(key)) return Packing::kByOutput;
  const Config settings = config.object(key);
  const std::string method = one_of(  // MLX names none
      settings, "quant_method",
      {"mlx", "awq", "gptq", "compressed-tensors", "modelopt", "fp8", "fbgemm_fp8", "mxfp4"});
  if (method == "awq") {
    check_integers(settings, "bits");
    one_of(settings, "version", {"gemm"});
    return Packing::kAwq;
  }
  if (method == "gptq") {
    check_integers(settings, "bits");
    const char* format = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
    return one_of(settings, format, {"gptq", "gptq_v2"}) == "gptq" ? Packing::kGptq
                                                                   : Packing::kGptqV2;
  }
  if (method == "compressed-tensors") check_compressed_tensors(settings);
  if (method == "fp8") check_float8_blocks(settings, "weight_block_size");
  if (method == "modelopt") {
    one_of(settings, "quant_algo",
           {"nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"});
  }
  if (method == "mlx" && one_of(settings, "mode", {"affine", "mxfp4", "nvfp4"}) == "affine") {
    check_integers(settings, "bits");
  }
  return Packing::kByOutput;
}

}  // namespace foveal
