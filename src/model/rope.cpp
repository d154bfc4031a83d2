#include "model/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace foveal::engine {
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

/// Likewise, but blending by the pair's number, and making up for the entropy that this adds.
void scale_as_yarn(const Config& config, const Config& settings, double theta, Rope& rope) {
  const double context = config.positive("max_position_embeddings", 2048);
  const double original = settings.positive("original_max_position_embeddings", context);
  const double factor = settings.positive("factor", context / original);
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_with = [&](double turns) {
    return pairs * std::log(original / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  double low = pair_with(settings.positive("beta_fast", 32));
  double high = pair_with(settings.positive("beta_slow", 1));
  if (settings.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  for (double pair = 0; double& frequency : rope.frequencies) {
    const double slowed = std::clamp((pair++ - low) / (high == low ? 1e-3 : high - low), 0.0, 1.0);
    frequency = std::lerp(frequency, frequency / factor, slowed);
  }

  const auto gain = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(factor, 1.0));
  };
  const double own = settings.number("mscale", 0);
  const double all = settings.number("mscale_all_dim", 0);
  rope.magnitude =
      settings.number("attention_factor", own != 0 && all != 0 ? gain(own) / gain(all) : gain(1));
  rope.softmax_factor = gain(all) * gain(all);
}

/// Each pair has a factor of its own, from one list within the original context and one beyond.
void scale_as_longrope(const Config& config, const Config& settings, Rope& rope) {
  const std::string key = "original_max_position_embeddings";
  rope.original_context = (config.has(key) ? config : settings).integer(key, 2, INT32_MAX);
  rope.long_frequencies = rope.frequencies;
  const size_t pairs = rope.frequencies.size();
  const std::vector<double> shorter = settings.positives("short_factor", pairs);
  const std::vector<double> longer = settings.positives("long_factor", pairs);
  for (size_t pair = 0; pair < pairs; ++pair) {
    rope.frequencies[pair] /= shorter[pair];
    rope.long_frequencies[pair] /= longer[pair];
  }
  const auto original = static_cast<double>(rope.original_context);
  const double factor =
      settings.positive("factor", config.positive("max_position_embeddings", original) / original);
  rope.magnitude = settings.number(
      "attention_factor", std::sqrt(1 + std::log(std::max(factor, 1.0)) / std::log(original)));
}

std::string scheme_of(const std::optional<Config>& settings) {
  if (!settings) return "default";
  if (settings->has("long_factor")) return "longrope";  // which Phi-3 once called su, and yarn
  return settings->text("rope_type", settings->text("type", "default"));
}

}  // namespace

Rope Rope::for_context(int64_t context) const {
  Rope chosen = *this;
  if (!long_frequencies.empty() && context > original_context)
    chosen.frequencies = long_frequencies;
  return chosen;
}

double Rope::query_scale(int64_t position) const {
  const int64_t contexts = position / original_context;
  return 1 + query_growth * std::log1p(static_cast<double>(contexts));
}

void Rope::append(Position position, std::vector<float>& table, double scale) const {
  const int64_t pairs = size() / 2;
  const auto row = table.insert(table.end(), size(), 0);
  std::fill_n(row, still_pairs, scale);
  for (int64_t pair = still_pairs; pair < pairs; ++pair) {
    const Axis axis = axes.empty() ? kTime : axes[pair - still_pairs];
    const double angle = static_cast<double>(position[axis]) * frequencies[pair - still_pairs];
    row[pair] = static_cast<float>(scale * magnitude * std::cos(angle));
    row[pairs + pair] = static_cast<float>(scale * magnitude * std::sin(angle));
  }
}

std::optional<Config> rope_settings(const Config& config) {
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (config.has(key)) return config.object(key);
  }
  return std::nullopt;
}

int64_t read_context(const Config& config) {
  const int64_t stated = config.integer("max_position_embeddings", 1, INT32_MAX, 2048);
  const std::optional<Config> settings = rope_settings(config);
  if (!settings || scheme_of(settings) != "yarn") return stated;
  const double reach = settings->positive("factor", 1) *
                       settings->positive("original_max_position_embeddings", stated);
  return std::max(stated, static_cast<int64_t>(std::min<double>(reach, INT32_MAX)));
}

Rope read_rope(const Config& config, const std::optional<Config>& settings, double theta,
               int64_t size) {
  const std::string scheme = scheme_of(settings);
  const double usual = config.number("partial_rotary_factor", 1);
  const double share = settings ? settings->number("partial_rotary_factor", usual) : usual;
  if (std::isnan(share) || share <= 0 || share > 1) {
    config.refuse("partial_rotary_factor is ", share, ", but must be above 0 and at most 1");
  }
  // The proportional scheme spreads its pairs over the whole head, and stills the slow ones.
  const auto turning = static_cast<int64_t>(share * static_cast<double>(size));
  if (scheme != "proportional") size = turning;
  if (size % 2 != 0 || size == 0) config.refuse("the rotary size is ", size, ", but must be even");

  Rope rope{.interleaved = config.flag("rope_interleave", false)};
  if (settings) theta = settings->positive("rope_theta", theta);
  for (int64_t feature = 0; feature < size; feature += 2) {
    const double exponent = -static_cast<double>(feature) / static_cast<double>(size);
    rope.frequencies.push_back(feature + 1 < turning ? std::pow(theta, exponent) : 0);
  }
  if (!settings) return rope;

  if (scheme == "linear" || scheme == "proportional") {
    const double factor =
        settings->positive("factor", scheme == "linear" ? std::nullopt : std::optional(1.0));
    for (double& frequency : rope.frequencies) frequency /= factor;
  } else if (scheme == "llama3") {
    scale_as_llama3(*settings, rope.frequencies);
  } else if (scheme == "yarn") {
    scale_as_yarn(config, *settings, theta, rope);
  } else if (scheme == "longrope") {
    scale_as_longrope(config, *settings, rope);
  } else if (scheme != "default" && scheme != "dynamic") {  // which differ only past the context
    settings->refuse("the rotary scheme '", scheme,
                     "' is not supported; foveal has default, dynamic, linear, llama3, longrope, "
                     "proportional and yarn");
  }
  return rope;
}

void interleave_axes(const Config& config, std::vector<int64_t> usual_sections, Rope& rope) {
  const std::optional<Config> settings = rope_settings(config);
  const std::vector<int64_t> sections = settings && settings->has("mrope_section")
                                            ? settings->integers("mrope_section")
                                            : std::move(usual_sections);
  if (sections.size() < 3) config.refuse("mrope_section must have three numbers");
  for (int64_t pair = 0; pair < std::ssize(rope.frequencies); ++pair) {
    rope.axes.push_back(pair / 3 < sections[pair % 3] ? static_cast<Rope::Axis>(pair % 3)
                                                      : Rope::kTime);
  }
}

Rope rope_of_layers(const Config& config, const std::string& kind, const std::string& theta,
                    int64_t size) {
  const std::optional<Config> all = rope_settings(config);
  return read_rope(config, all && all->has(kind) ? std::optional(all->object(kind)) : std::nullopt,
                   config.positive(theta), size);
}

}  // namespace foveal::engine
