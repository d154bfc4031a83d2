// Tensor parallelism: which heads, columns or experts fall to a rank. Each must get some.
#pragma once

#include <string_view>

#include "core/cluster.hpp"

namespace foveal::engine {

/// `what` names the things in the plural.
void check_sharding(Rank rank, int64_t size, int64_t unit, std::string_view what);

/// Whole units, of which the last may be short.
Range shard(Rank rank, int64_t size, int64_t unit, std::string_view what);

/// Whole groups of heads or, if those are too few, a part of one group. Each head has `size`
/// columns of a matrix that can be cut only at multiples of `block`.
Range shard_heads(Rank rank, int64_t heads, int64_t group, int64_t size, int64_t block);

/// The features of some heads, and the groups that they belong to.
constexpr Range features_of(Range heads, int64_t size) {
  return {heads.begin * size, heads.end * size};
}
constexpr Range groups_of(Range heads, int64_t group) {
  return {heads.begin / group, ceil_div(heads.end, group)};
}

}  // namespace foveal::engine
