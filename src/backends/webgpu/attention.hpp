// Attention in three steps: queries are packed as float32, workgroups leave softmax states, and
// those are merged into the result.
#pragma once

#include <functional>

#include "backends/gpu/item_planner.hpp"
#include "backends/webgpu/boxes.hpp"
#include "foveal/ops.hpp"

namespace foveal::webgpu {

using gpu::Wave;

/// Fills the plain and the rotary features, [1, tokens, heads, size], of a wave's queries in a
/// pass.
using LoadQueries = std::function<void(const Wave& wave, const Pass& pass, const Tensor& plain,
                                       const Tensor& rope)>;

/// Reads no query from the problem. If `deterministic`, a row's bits depend on no other row.
FOVEAL_INTERNAL void attend(const Plan& plan, const Problem& problem,
                            const LoadQueries& load_queries, bool deterministic);

/// With the problem's own queries.
void attend(const Plan& plan, const Problem& problem);

}  // namespace foveal::webgpu
