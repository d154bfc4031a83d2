// Divides a plan's requests among workgroups.
//
// The tokens are split into microbatches, so that their queries and softmax states fit in scratch.
// The KV cache is split into segments, if it is larger than one binding may be. A row has one state
// for each split of its keys. Where a split spans several segments or is long, later dispatches
// resume from the state that earlier ones left.
#pragma once

#include <map>

#include "backends/gpu/item.hpp"
#include "backends/gpu/region.hpp"
#include "core/problem.hpp"

namespace foveal::gpu {

inline constexpr int64_t kItemsWanted = 512;  // of one request, to fill a large GPU

struct Microbatch {
  Range batch, queries;

  int64_t tokens() const { return batch.size() * queries.size(); }
};

struct Dispatch {
  size_t pass;
  size_t segment;
  int64_t round;
  bool direct;

  auto operator<=>(const Dispatch&) const = default;
};

struct MicrobatchItems {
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
  /// `segments` are of [page, head, slot].
  ItemPlanner(const Plan& plan, const ItemShapes& shapes, std::span<const Region> segments);

  /// Halves the tokens until no part is too_large(), and calls visit() on each.
  template <class TooLarge, class Visit>
  void for_each_microbatch(const TooLarge& too_large, const Visit& visit) const {
    const Microbatch all = all_tokens();
    if (all.tokens() == 0) return;
    for_each_part(
        {all.batch, all.queries},
        [&](const Region& region) {
          return outer_axis(region, 2, too_large(Microbatch{region[0], region[1]}));
        },
        [&](const Region& region) { visit(Microbatch{region[0], region[1]}); });
  }

  /// That each head of the microbatch has, over all its tokens.
  int64_t count_states(const Microbatch& micro) const;
  /// Likewise, and at most.
  int64_t count_scores(const Microbatch& micro) const;
  /// The plan's pages begin the table.
  MicrobatchItems list(const Microbatch& micro) const;

 private:
  /// Depends on the request alone.
  struct KeySplit {
    bool direct;
    Range keys;
    int64_t rows, states_per_split, splits;

    int64_t states() const { return splits * states_per_split; }
  };

  Microbatch all_tokens() const;
  int64_t rows_together(int64_t queries) const {
    return plan_.group_size() * (plan_.lists ? 1 : queries);
  }
  KeySplit divide(const Request& request) const;
  /// Calls visit(pass, request, key_split, its queries in the microbatch).
  template <class Visit>
  void for_each_request(const Microbatch& micro, const Visit& visit) const;
  /// For each split, block of rows and KV head. `item` has what they all share.
  void add_items(size_t pass, const Request& request, const KeySplit& key_split,
                 std::span<const Query> queries, Item item, MicrobatchItems& items) const;
  void add_stretches(Dispatch dispatch, const Request& request, Item item, Range keys,
                     MicrobatchItems& items) const;
  Range trim_to_segment(const Request& request, Range keys, const Region& segment) const;

  const Plan& plan_;
  std::span<const Region> segments_;
  ItemShapes shapes_;
  std::vector<std::vector<KeySplit>> key_splits_;  // [pass][request]
};

/// Of each token's query, if the plan rotates them.
std::vector<int64_t> rotary_positions(const Plan& plan, const Microbatch& micro);

/// Floats in a row's state: its sums in whole quads, then its top score and the sum of its weights.
inline int64_t state_size(int64_t value_size) { return round_up(value_size, 4) + 4; }

}  // namespace foveal::gpu
