#include "engine/defaults.hpp"

#include <algorithm>

#include "engine/sampler.hpp"

namespace foveal {

void read_defaults(const std::filesystem::path& folder, const Config& config, ModelInfo& info) {
  const auto path = folder / "generation_config.json";
  std::error_code ignored;
  const Config settings = exists(path, ignored) ? Config(path) : config;

  info.end_tokens = config.integers("eos_token_id");
  for (const int64_t token : settings.integers("eos_token_id")) {
    if (std::ranges::count(info.end_tokens, token) == 0) info.end_tokens.push_back(token);
  }
  info.sampling = {
      .repetition_penalty = settings.number("repetition_penalty", 1),
      .temperature = settings.flag("do_sample", false) ? settings.number("temperature", 1) : 0,
      .top_k = std::max<int64_t>(settings.integer("top_k", -1, INT32_MAX, 0), 0),
      .top_p = settings.number("top_p", 1),
      .min_p = settings.number("min_p", 0)};
  try {
    check_sampling(info.sampling);
  } catch (const Error& error) {
    settings.refuse(error.what());
  }
}

}  // namespace foveal
