// Divides a plan's requests among workgroups.
//
// The tokens go in waves, whose queries and states fit in scratch. The cache may be cut into slabs
// that each fit in a binding. A row has one state for each split of its keys. Where a split spans
// several slabs or is long, later dispatches resume from the state that earlier ones left.
#pragma once

#include <map>

#include "backends/gpu/box.hpp"
#include "backends/gpu/item.hpp"
#include "core/problem.hpp"

namespace foveal::gpu {

inline constexpr int64_t kItemsWanted = 512;  // of one request, to fill a large GPU

struct Wave {
  Range batch, queries;

  int64_t tokens() const { return batch.size() * queries.size(); }
};

struct Dispatch {
  size_t pass;
  size_t slab;
  int64_t round;
  bool direct;

  auto operator<=>(const Dispatch&) const = default;
};

struct WaveItems {
  std::vector<Query> queries;  // [pass][token]
  std::map<Dispatch, std::vector<Item>> dispatches;
};

/// What a backend's kernels take. A request with few rows is direct, and any other is tiled.
struct ItemShapes {
  int64_t most_direct_rows;  // in a request
  int64_t direct_rows;       // in an item
  int64_t direct_states;     // that such an item leaves for each row
  int64_t tiled_rows;
  int64_t stretch;  // no item's keys cross a multiple of this
  int64_t scratch_bytes;
  int64_t items_wanted;  // up to which a request's keys are split
};

class ItemPlanner {
 public:
  /// `slabs` are of [page, head, slot].
  ItemPlanner(const Plan& plan, const ItemShapes& shapes, std::span<const Box> slabs);

  /// Halves the tokens until no part is too_large(), and calls visit() on each.
  template <class TooLarge, class Visit>
  void for_each_wave(const TooLarge& too_large, const Visit& visit) const {
    const Wave all = all_tokens();
    if (all.tokens() == 0) return;
    for_each_part(
        {all.batch, all.queries},
        [&](const Box& box) { return outer_axis(box, 2, too_large(Wave{box[0], box[1]})); },
        [&](const Box& box) { visit(Wave{box[0], box[1]}); });
  }

  /// That each head of the wave has, over all its tokens.
  int64_t count_states(const Wave& wave) const;
  /// Likewise, and at most.
  int64_t count_scores(const Wave& wave) const;
  /// The plan's pages begin the table.
  WaveItems list(const Wave& wave) const;

 private:
  /// Depends on the request alone.
  struct Division {
    bool direct;
    Range keys;
    int64_t rows, states_per_split, splits;

    int64_t states() const { return splits * states_per_split; }
  };

  Wave all_tokens() const;
  Division divide(const Request& request) const;
  /// Calls visit(pass, request, division, its queries in the wave).
  template <class Visit>
  void for_each_request(const Wave& wave, const Visit& visit) const;
  /// For each split, block of rows and KV head. `item` has what they all share.
  void add_items(size_t pass, const Request& request, const Division& division,
                 std::span<const Query> queries, Item item, WaveItems& items) const;
  void add_stretches(Dispatch dispatch, const Request& request, Item item, Range keys,
                     WaveItems& items) const;
  Range trim_to_slab(const Request& request, Range keys, const Box& slab) const;

  const Plan& plan_;
  std::span<const Box> slabs_;
  ItemShapes shapes_;
  std::vector<std::vector<Division>> divisions_;  // [pass][request]
};

/// Of each token's query, if the plan rotates them.
std::vector<int64_t> rotary_positions(const Plan& plan, const Wave& wave);

/// Floats in a row's state: its sums in whole quads, then its top score and the sum of its weights.
inline int64_t state_size(int64_t value_size) { return round_up(value_size, 4) + 4; }

}  // namespace foveal::gpu
