// Attention in three steps: queries are packed as float32, workgroups leave softmax states, and
// those are merged into the result.
#pragma once

#include <functional>

#include "backends/gpu/item_planner.hpp"
#include "backends/webgpu/regions.hpp"
#include "core/attention_backend.hpp"

namespace foveal::webgpu {

using gpu::Microbatch;

/// Fills the plain and the rotary features, [1, tokens, heads, size], of a microbatch's queries in
/// a pass.
using LoadQueries = std::function<void(const Microbatch& micro, const Pass& pass,
                                       const Tensor& plain, const Tensor& rope)>;

/// Reads no query from the problem. If `deterministic`, a row's bits depend on no other row.
FOVEAL_INTERNAL void attend(const Plan& plan, const Problem& problem,
                            const LoadQueries& load_queries, bool deterministic);

/// With the problem's own queries.
void attend(const Plan& plan, const Problem& problem);

/// As much of a cache as the plan names: [page, head, slot, feature].
Tensor cache_of(const Plan& plan, const Rows& rows);

/// Each of its arrays must fit in one binding.
FOVEAL_INTERNAL void select_keys(const Plan& plan, const Selection& selection);

/// Linear attention.
FOVEAL_INTERNAL void apply_delta_rule(const DeltaProblem& problem, bool deterministic);

}  // namespace foveal::webgpu
