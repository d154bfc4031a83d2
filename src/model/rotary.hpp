#pragma once

#include <vector>

#include "formats/config.hpp"

namespace foveal {

struct RotaryScheme {
  std::vector<double> frequencies;  // radians per position, for each pair of features
  double magnitude = 1;             // of the cosines and sines
  double softmax_factor = 1;        // that YaRN gives the scale of latent attention
  bool interleaved = false;

  /// Appends the cosines and then the sines of a position.
  void append(int64_t position, std::vector<float>& table) const;
};

/// rope_scaling or else rope_parameters, if there is either.
std::optional<Config> rotary_settings(const Config& config);

/// `theta` serves unless the settings have their own.
RotaryScheme read_rotary(const Config& config, const std::optional<Config>& settings, double theta,
                         int64_t size);

}  // namespace foveal
