#pragma once

#include <vector>

#include "load/config.hpp"

namespace foveal::engine {

/// Rotary position embedding (RoPE), with any scaling: linear, Llama 3's or YaRN.
struct Rope {
  std::vector<double> frequencies;  // radians per position, for each pair of features
  double magnitude = 1;             // of the cosines and sines
  double softmax_factor = 1;        // that YaRN gives the scale of MLA
  bool interleaved = false;

  /// Appends the cosines and then the sines of a position.
  void append(int64_t position, std::vector<float>& table) const;
  bool operator==(const Rope&) const = default;
};

/// rope_scaling or else rope_parameters, if there is either.
std::optional<Config> rope_settings(const Config& config);

/// `theta` serves unless the settings have their own.
Rope read_rope(const Config& config, const std::optional<Config>& settings, double theta,
               int64_t size);

}  // namespace foveal::engine
