// What dense and batched attention share when they run.
#pragma once

#include <array>
#include <string_view>

#include "core/problem.hpp"

namespace foveal {

/// Checks all that does not depend on the layout: types, devices, scales and overlaps.
void check_tensors(const AttentionTensors& tensors);
void check_tensors(const IndexerTensors& tensors);

/// What a mask must broadcast to: [batch, heads, queries, keys].
struct MaskShape {
  std::array<int64_t, 4> sizes;
  int rank;  // the caller's; the axes before those are 1
  std::string_view axes;
};

/// Adds masks, lists, slopes, sinks and scales to a problem with its other arrays, and solves it.
void run_problem(const Plan& plan, Problem problem, const AttentionTensors& tensors,
                 const MaskShape& mask_shape, const Execution& execution);

void run_selection(const Plan& plan, const Selection& selection, Device device,
                   const Execution& execution);

}  // namespace foveal
