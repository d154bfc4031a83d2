#include "runtime/sharding.hpp"

#include <numeric>

#include "core/error.hpp"

namespace foveal::engine {

void check_sharding(Rank rank, int64_t size, int64_t unit, std::string_view what) {
  const std::string reason = ", since blocks or groups keep " + std::to_string(unit) + " together";
  require(ceil_div(size, unit) >= rank.count, "cannot split ", size, " ", what, " among ",
          rank.count, " ranks", unit > 1 ? reason : "", "; use at most ", ceil_div(size, unit));
}

Range shard(Rank rank, int64_t size, int64_t unit, std::string_view what) {
  check_sharding(rank, size, unit, what);
  return features_of(rank.part_of(ceil_div(size, unit)), unit).intersect({0, size});
}

Range shard_heads(Rank rank, int64_t heads, int64_t group, int64_t size, int64_t block) {
  const int64_t unit = block / std::gcd(block, size);
  const int64_t groups = heads / group;
  if (group % unit != 0 || groups >= rank.count) {
    return shard(rank, heads, std::lcm(unit, group), "heads");
  }
  check_sharding(rank, heads, unit, "heads");
  const auto ranks_of = [&](int64_t index) { return Range{0, rank.count}.part(index, groups); };
  int64_t own = 0;
  while (!ranks_of(own).contains(rank.index)) ++own;
  const Rank within{rank.index - ranks_of(own).begin, ranks_of(own).size()};
  return shard(within, group, unit, "heads").shift(own * group);
}

}  // namespace foveal::engine
