// What dense and batched attention share when they plan.
#pragma once

#include "core/problem.hpp"

namespace foveal {

inline constexpr int64_t kMaxQueries = int64_t{1} << 28;  // in one call
inline constexpr int64_t kMaxHeads = 65536;

/// A plan with no requests yet.
Plan start_plan(const Heads& heads, const AttentionOptions& options);

/// Gives a position to each query of the last pass, whose requests are the caller's.
void place_queries(Plan& plan, const AttentionOptions& options);

}  // namespace foveal
