#include "model/architecture.hpp"

namespace foveal {
namespace {

void check_quantization(const Config& settings) {
  const std::string method = settings.text("quant_method");
  if (method != "fp8" && method != "mxfp4") {
    settings.refuse("the quantization '", method, "' is not supported; foveal reads fp8 and mxfp4");
  }
  if (method == "fp8" &&
      settings.integers("weight_block_size") != std::vector{kFloat8Block, kFloat8Block}) {
    settings.refuse("weight_block_size must be [128, 128]");
  }
}

}  // namespace

Architecture find_architecture(const Config& config) {
  constexpr std::pair<std::string_view, Architecture> kArchitectures[] = {
      {"llama", build_llama},          {"mistral", build_mistral},       {"qwen2", build_qwen},
      {"qwen3", build_qwen},           {"qwen3_moe", build_qwen},        {"qwen3_5", build_qwen3_5},
      {"qwen3_5_moe", build_qwen3_5},  {"gemma2", build_gemma2},         {"gemma3", build_gemma3},
      {"gemma4", build_gemma4},        {"gemma4_unified", build_gemma4}, {"gpt_oss", build_gpt_oss},
      {"deepseek_v2", build_deepseek}, {"deepseek_v3", build_deepseek}};
  if (config.has("quantization_config")) check_quantization(config.object("quantization_config"));
  const std::string type = config.text("model_type");
  std::string known;
  for (const auto& [name, build] : kArchitectures) {
    if (name == type || std::string(name) + "_text" == type) return build;
    known.append(known.empty() ? "" : ", ").append(name);
  }
  config.refuse("the architecture '", type, "' is not supported; foveal runs ", known);
}

}  // namespace foveal
