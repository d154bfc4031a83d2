// The lists of sparse attention, as a caller gives them.
#pragma once

#include "attention/checks.hpp"
#include "core/problem.hpp"

namespace foveal {

inline constexpr int64_t kMaxListedKeys = int64_t{1} << 30;

/// Checks their shape. `leading` is what all axes but the last must broadcast to.
KeyLists lists_of(const Tensor& key_indices, std::span<const int64_t> leading,
                  std::string_view axes);

/// Checks that each is -1 or a key of its request, for which a GPU's work is waited for.
Rows checked_key_indices(const Plan& plan, const Tensor& key_indices);

}  // namespace foveal
