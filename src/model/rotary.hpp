#pragma once

#include <vector>

#include "formats/config.hpp"

namespace foveal {

/// Radians per position for each pair of features, from rope_theta and rope_scaling or from
/// rope_parameters.
std::vector<double> rotary_frequencies(const Config& config, int64_t head_size);

}  // namespace foveal
