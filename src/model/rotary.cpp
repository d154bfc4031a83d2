#include "model/rotary.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace foveal {
namespace {

/// Slows the pairs that turn only a few times over the original context, and blends in between.
void scale_as_llama3(const Config& settings, std::vector<double>& frequencies) {
  const double factor = settings.positive("factor");
  const double low = settings.positive("low_freq_factor");
  const double high = settings.positive("high_freq_factor");
  const double context = settings.positive("original_max_position_embeddings");
  for (double& frequency : frequencies) {
    const double turns = context * frequency / (2 * std::numbers::pi);
    const double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    frequency = std::lerp(frequency / factor, frequency, kept);
  }
}

}  // namespace

std::vector<double> rotary_frequencies(const Config& config, int64_t head_size) {
  if (head_size % 2 != 0) config.refuse("the head size is ", head_size, ", but must be even");
  const std::string key = config.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const Config settings = config.has(key) ? config.object(key) : config;
  if (settings.number("partial_rotary_factor", config.number("partial_rotary_factor", 1)) != 1) {
    config.refuse("a partial_rotary_factor other than 1 is not supported");
  }

  const double theta = settings.positive("rope_theta", config.positive("rope_theta", 10000));
  std::vector<double> frequencies;
  for (int64_t feature = 0; feature < head_size; feature += 2) {
    frequencies.push_back(
        std::pow(theta, -static_cast<double>(feature) / static_cast<double>(head_size)));
  }
  if (!config.has(key)) return frequencies;

  const std::string scheme = settings.text("rope_type", settings.text("type", "default"));
  if (scheme == "linear") {
    for (double& frequency : frequencies) frequency /= settings.positive("factor");
  } else if (scheme == "llama3") {
    scale_as_llama3(settings, frequencies);
  } else if (scheme != "default") {
    settings.refuse("the rotary scheme '", scheme,
                    "' is not supported; foveal has default, linear and llama3");
  }
  return frequencies;
}

}  // namespace foveal
