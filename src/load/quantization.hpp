#pragma once

#include "load/config.hpp"

namespace foveal {

/// What the tensors of a quantized checkpoint cannot tell by their names, types and shapes.
enum class Packing { kByOutput, kGptq, kGptqV2, kAwq };

/// Refuses a config that names a quantization which foveal cannot read.
Packing read_packing(const Config& config);

}  // namespace foveal
