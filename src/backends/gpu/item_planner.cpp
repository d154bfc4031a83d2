#include "backends/gpu/item_planner.hpp"

#include "core/error.hpp"

namespace foveal::gpu {
namespace {

uint32_t word(int64_t value) { return static_cast<uint32_t>(value); }

Query describe(const Plan& plan, const Request& request, int64_t query, int64_t first_state,
               int64_t states) {
  Range keys = plan.visible_keys(request, query);
  if (keys.empty()) keys = {};
  const int64_t position = plan.positions[request.first_token + query];
  const int64_t near = std::clamp<int64_t>(position, 0, request.keys.end);
  return {.begin = word(keys.begin),
          .end = word(keys.end),
          .position = word(near),
          .farther = static_cast<float>(std::abs(position - near)),
          .first_state = word(first_state),
          .states = word(states)};
}

}  // namespace

std::vector<int64_t> rotary_positions(const Plan& plan, const Microbatch& micro) {
  std::vector<int64_t> positions;
  const int64_t batch_queries = plan.passes.back().requests[0].queries;
  for (int64_t batch = micro.batch.begin; plan.rotary && batch < micro.batch.end; ++batch) {
    for (int64_t query = micro.queries.begin; query < micro.queries.end; ++query) {
      const int64_t token = batch * batch_queries + query;
      positions.push_back(plan.positions[token] + plan.rotary.query_shifts[token]);
    }
  }
  return positions;
}

ItemPlanner::ItemPlanner(const Plan& plan, const ItemShapes& shapes,
                         std::span<const Region> segments)
    : plan_(plan), segments_(segments), shapes_(shapes) {
  for (const Pass& pass : plan.passes) {
    std::vector<KeySplit>& divisions = key_splits_.emplace_back();
    for (const Request& request : pass.requests) divisions.push_back(divide(request));
  }
}

ItemPlanner::KeySplit ItemPlanner::divide(const Request& request) const {
  require(request.keys.end < INT32_MAX, "a request has ", request.keys.end,
          " keys, but on a GPU may have at most ", INT32_MAX - 1);
  const int64_t rows = rows_together(request.queries);
  const bool direct = rows <= shapes_.most_direct_rows;
  KeySplit key_split{.direct = direct,
                     .rows = direct ? shapes_.direct_rows : shapes_.tiled_rows,
                     .states_per_split = direct ? shapes_.direct_states : 1};
  for (int64_t query = 0; query < request.queries; ++query) {
    key_split.keys = key_split.keys.hull(plan_.places(request, query));
  }
  if (key_split.keys.empty()) return key_split;
  const int64_t groups =
      ceil_div(rows, key_split.rows) * plan_.heads.kv_heads * (plan_.lists ? request.queries : 1);
  const int64_t split_bytes =
      4 * key_split.states_per_split * plan_.heads.query_heads * state_size(plan_.heads.value_size);
  const int64_t room = shapes_.scratch_bytes / split_bytes / std::ssize(plan_.passes);
  key_split.splits = std::clamp<int64_t>(std::min(shapes_.items_wanted / groups, room), 1,
                                         request.chunks(key_split.keys).size());
  return key_split;
}

template <class Visit>
void ItemPlanner::for_each_request(const Microbatch& micro, const Visit& visit) const {
  for (size_t pass = 0; pass < plan_.passes.size(); ++pass) {
    for (size_t index = 0; index < key_splits_[pass].size(); ++index) {
      const Request& request = plan_.passes[pass].requests[index];
      const Range queries =
          micro.queries.shift(-request.first_query).intersect({0, request.queries});
      if (micro.batch.contains(request.batch) && !queries.empty()) {
        visit(pass, request, key_splits_[pass][index], queries);
      }
    }
  }
}

Microbatch ItemPlanner::all_tokens() const {
  Microbatch all;
  for (const Request& request : plan_.passes.back().requests) {
    all.batch = all.batch.hull({request.batch, request.batch + 1});
    all.queries = all.queries.hull({request.first_query, request.first_query + request.queries});
  }
  return all;
}

int64_t ItemPlanner::count_states(const Microbatch& micro) const {
  int64_t states = 0;
  for_each_request(micro, [&](size_t, const Request&, const KeySplit& key_split, Range queries) {
    states += queries.size() * key_split.states();
  });
  return states;
}

int64_t ItemPlanner::count_scores(const Microbatch& micro) const {
  int64_t scores = 0;
  for_each_request(micro, [&](size_t, const Request&, const KeySplit& key_split, Range queries) {
    const int64_t window = plan_.lists ? kMaxPosition : plan_.left + plan_.right + 1;
    scores += queries.size() * std::min(key_split.keys.size(), window);
  });
  return scores;
}

MicrobatchItems ItemPlanner::list(const Microbatch& micro) const {
  MicrobatchItems items{std::vector<Query>(plan_.passes.size() * micro.tokens())};
  int64_t states = 0;
  const auto add = [&](size_t pass, const Request& request, const KeySplit& key_split,
                       Range queries) {
    const int64_t batch = request.batch - micro.batch.begin;
    const int64_t first_query = request.first_query + queries.begin - micro.queries.begin;
    const int64_t first_token = batch * micro.queries.size() + first_query;
    const std::span own(&items.queries[pass * micro.tokens() + first_token], queries.size());
    for (int64_t query = queries.begin; Query& each : own) {
      each = describe(plan_, request, query++, states, key_split.states());
      states += key_split.states();
    }
    const Item common{.first_page = word(request.first_page),
                      .slot_shift = word(request.first_slot - request.keys.begin),
                      .first_token = word(first_token),
                      .batch = word(batch),
                      .first_query = word(first_query)};
    add_items(pass, request, key_split, own, common, items);
  };
  for_each_request(micro, add);
  return items;
}

void ItemPlanner::add_items(size_t pass, const Request& request, const KeySplit& key_split,
                            std::span<const Query> queries, Item item,
                            MicrobatchItems& items) const {
  const int64_t group = plan_.group_size();
  const int64_t rows = std::ssize(queries) * group;
  const int64_t together = rows_together(std::ssize(queries));
  for (int64_t split = 0; split < key_split.splits; ++split) {
    const Range chunks = request.chunks(key_split.keys).part(split, key_split.splits);
    const Range own{chunks.begin * request.chunk_size, chunks.end * request.chunk_size};
    item.first_state = word(split * key_split.states_per_split);
    // The last rows go first: under a causal mask they have the most keys.
    for (int64_t end = rows, row = 0; end > 0; end = row) {
      row = end - 1 - (end - 1) % together % key_split.rows;
      Range any;
      Range all = plan_.lists ? request.keys : own;
      for (int64_t query = row / group; query < ceil_div(end, group); ++query) {
        const Range seen{queries[query].begin, queries[query].end};
        any = any.hull(seen);
        all = all.intersect(seen);
      }
      if (plan_.lists && !any.empty()) any = key_split.keys;
      item.shared_begin = word(all.begin);
      item.shared_end = word(all.end);
      item.first_row = word(row);
      item.rows = word(end - row);
      for (item.kv_head = 0; item.kv_head < plan_.heads.kv_heads; ++item.kv_head) {
        add_stretches({.pass = pass, .direct = key_split.direct}, request, item, any.intersect(own),
                      items);
      }
    }
  }
}

void ItemPlanner::add_stretches(Dispatch dispatch, const Request& request, Item item, Range keys,
                                MicrobatchItems& items) const {
  const Range seen{item.shared_begin, item.shared_end};
  for (dispatch.segment = 0; dispatch.segment < segments_.size(); ++dispatch.segment) {
    const Region& segment = segments_[dispatch.segment];
    if (plan_.lists) {  // any place of which may name a key of this segment
      const Range inside = trim_to_segment(request, seen, segment);
      if (inside.empty()) continue;
      item.shared_begin = word(inside.begin);
      item.shared_end = word(inside.end);
    }
    dispatch.round = 0;
    for (int64_t key = keys.begin; key < keys.end && segment[1].contains(item.kv_head);
         key = round_up(key + 1, shapes_.stretch)) {
      Range own = keys.intersect({key, round_up(key + 1, shapes_.stretch)});
      if (!plan_.lists) own = trim_to_segment(request, own, segment);
      if (own.empty()) continue;
      item.begin = word(own.begin);
      item.end = word(own.end);
      items.dispatches[dispatch].push_back(item);
      item.resumes = 1;
      ++dispatch.round;
    }
  }
  if (item.resumes != 0) return;
  dispatch.segment = 0;  // with no keys, it leaves empty states
  items.dispatches[dispatch].push_back(item);
}

Range ItemPlanner::trim_to_segment(const Request& request, Range keys,
                                   const Region& segment) const {
  if (segments_.size() == 1) return keys;
  const int64_t shift = request.first_slot - request.keys.begin;
  const int64_t size = plan_.page_size;
  Range inside;
  for (int64_t page = (keys.begin + shift) / size; page * size < keys.end + shift; ++page) {
    if (!segment[0].contains(plan_.pages[request.first_page + page])) continue;
    inside = inside.hull(keys.intersect(segment[2].shift(page * size - shift)));
  }
  return inside;
}

}  // namespace foveal::gpu
