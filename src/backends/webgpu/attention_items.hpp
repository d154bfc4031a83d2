// Divides a plan's requests among workgroups.
//
// The tokens go in waves, whose queries and states fit in scratch. The cache is cut into slabs that
// each fit in a binding. A row has one state for each split of its keys. Where a split spans
// several slabs or is long, later dispatches resume from the state that earlier ones left.
#pragma once

#include <map>

#include "backends/webgpu/boxes.hpp"
#include "core/problem.hpp"

namespace foveal::webgpu {

/// One workgroup's, as in attention.wgsl.
struct Item {
  uint32_t begin, end;                // keys
  uint32_t shared_begin, shared_end;  // keys that every row sees
  uint32_t first_page;                // in the table
  uint32_t slot_shift;                // from a key to its place in the request's pages
  uint32_t kv_head;
  uint32_t first_row, rows;     // from the request's first token in the wave
  uint32_t first_token;         // that token, in the wave
  uint32_t batch, first_query;  // likewise, on the axes of the mask
  uint32_t first_state;         // among each token's
  uint32_t resumes;
};

/// One token of one pass.
struct Query {
  uint32_t begin, end;  // keys that it sees
  uint32_t position;    // or the nearest that 31 bits hold
  float farther;        // how far the true one is from that
  uint32_t first_state, states;
};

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

class ItemPlanner {
 public:
  static constexpr int64_t kTile = 64;

  /// If `deterministic`, a row's bits depend on no other row. `slabs` are of [page, head, slot].
  ItemPlanner(const Plan& plan, std::span<const Box> slabs, bool deterministic);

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
    int64_t splits;

    int64_t rows() const { return direct ? 4 : 32; }
    int64_t states_per_split() const { return direct ? 4 : 1; }
    int64_t states() const { return splits * states_per_split(); }
  };

  Division divide(const Request& request, bool deterministic) const;
  /// Calls visit(pass, request, division, its queries in the wave).
  template <class Visit>
  void for_each_request(const Wave& wave, const Visit& visit) const;
  void add_stretches(Dispatch dispatch, const Request& request, Item item, Range keys,
                     WaveItems& items) const;
  Range trim_to_slab(const Request& request, Range keys, const Box& slab) const;

  const Plan& plan_;
  std::span<const Box> slabs_;
  int64_t stretch_;
  std::vector<std::vector<Division>> divisions_;  // [pass][request]
};

/// Floats in a row's state: its sums in whole quads, then its top score and the sum of its weights.
inline int64_t state_size(int64_t value_size) { return round_up(value_size, 4) + 4; }

}  // namespace foveal::webgpu
