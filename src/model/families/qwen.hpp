#pragma once

#include "model/builder.hpp"

namespace foveal {

/// The router and the routed experts, which every generation stores alike.
Mixture& add_qwen_mixture(Builder& builder, int64_t layer, Gate gate, bool normalized);

}  // namespace foveal
