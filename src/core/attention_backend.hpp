#pragma once

#include <span>

#include "core/delta_problem.hpp"
#include "core/problem.hpp"
#include "foveal/ops.hpp"

namespace foveal {

/// What a planner must know of a device to divide work for it.
struct Tiling {
  int64_t few_rows = 0;               // up to here, a request is bound by reading its keys
  int64_t least_rows = 0;             // with fewer, a task spends too much on preparing keys
  int64_t ample_rows = kMaxPosition;  // with so many, dividing rows costs less than merging states
  int64_t most_rows = 0;              // whose states fit the cache
  int64_t row_multiple = 1;
  int64_t most_heads = 1;  // that a task with few rows may read together
};

/// The attention library's ops on one kind of device. Arguments arrive checked. Thread-safe.
class AttentionBackend {
 public:
  virtual ~AttentionBackend() = default;

  virtual void attend(const Plan& plan, const Problem& problem, const Execution& execution) = 0;
  virtual void select_keys(const Plan& plan, const Selection& selection,
                           const Execution& execution) = 0;

  virtual void apply_delta_rule(const DeltaProblem& problem, const Execution& execution) = 0;
  virtual void append(const Append& append, const Execution& execution) = 0;
  virtual void classify_mask(const Tensor& mask, const Tensor& tiles,
                             const Execution& execution) = 0;
  virtual void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                            const Execution& execution) = 0;
  virtual void softcap(const Tensor& x, float cap, const Tensor& out,
                       const Execution& execution) = 0;
};

}  // namespace foveal
