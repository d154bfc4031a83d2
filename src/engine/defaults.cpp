#include "engine/defaults.hpp"

#include <algorithm>

#include "engine/sampler.hpp"

namespace foveal {

void read_defaults(const Checkpoint& checkpoint, ModelInfo& info) {
  const Config& settings = checkpoint.generation;
  const Config text = checkpoint.config.of_text_model();
  for (const Config* source : {&checkpoint.config, &text, &settings}) {
    const std::vector<int64_t> tokens = source->integers("eos_token_id");
    info.end_tokens.insert(info.end_tokens.end(), tokens.begin(), tokens.end());
  }
  std::ranges::sort(info.end_tokens);
  info.end_tokens.erase(std::ranges::unique(info.end_tokens).begin(), info.end_tokens.end());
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
