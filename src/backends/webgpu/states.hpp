// From softmax states to results.
#pragma once

#include "backends/gpu/item_planner.hpp"
#include "backends/webgpu/regions.hpp"
#include "foveal/ops.hpp"

namespace foveal::webgpu {

using gpu::Query, gpu::state_size;

struct States {
  Tensor states;                   // [1, states, heads, state size]
  std::span<const Query> queries;  // [pass][token]: which states are each token's
  Tensor sinks;                    // [1, heads, 1, 1], or empty
  double scale = 1;
  bool normalized = false;  // they hold outputs and log-sum-exps, not sums and top scores
};

/// out is [batch, heads, queries, size], and lse the same with one feature, or empty.
void finish(const States& states, const Tensor& out, const Tensor& lse);

void merge_states(std::span<const AttentionState> states, const AttentionState& result);

}  // namespace foveal::webgpu
