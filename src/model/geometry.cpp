// With a ring, each key is rotated once, at its true position. The distance from a query to a
// recent key is the same there as within the ring. The kept tokens are an earlier pass, for which
// the query is rotated to its place in the ring instead.
#include "model/geometry.hpp"

#include "attention/planner.hpp"
#include "model/division.hpp"

namespace foveal {

int64_t Geometry::recent_keys() const {
  return std::min(settings_.window, options_.ring.size - options_.ring.keep);
}

void Geometry::keep_heads(Rank rank, int64_t size) {
  Heads& heads = settings_.shape.heads;
  const int64_t group = heads.query_heads / heads.kv_heads;
  own_heads_ = divide_heads(rank, heads.query_heads, group, size, block_);
  own_key_heads_ = groups_of(own_heads_, group);
  heads.query_heads = own_heads_.size();
  heads.kv_heads = own_key_heads_.size();
}

void Geometry::configure(const ModelBackend& backend, const CacheOptions& options,
                         std::vector<Footprint::Pool>& pools) {
  options_ = options;
  settings_.shape.dtype = options.dtype;
  const Footprint::Pool wanted{.window = recent_keys(), .keep = options.ring.keep};
  const auto suits = [&](const Footprint::Pool& pool) {
    return pool.window == wanted.window && pool.slack == wanted.slack;
  };
  pool_ = std::ranges::find_if(pools, suits) - pools.begin();
  if (pool_ == pools.size()) pools.push_back(wanted);
  const auto layers = static_cast<int64_t>(layers_);
  pools[pool_].page_bytes += layers * backend.page_bytes(settings_.shape);
  pools[pool_].layer_page_bytes =
      std::max(pools[pool_].layer_page_bytes, backend.page_bytes(settings_.shape));
  pools[pool_].key_operations += layers * key_operations(heads());
  pools[pool_].prompt_key_operations += layers * prompt_key_operations();
}

void Geometry::allocate(ModelBackend& backend, std::span<const int64_t> pages,
                        int64_t /*context*/) {
  const CacheShape& shape = settings_.shape;
  while (caches_.size() < layers_) {
    caches_.push_back(
        {shape, backend.allocate(DType::kUint8, {pages[pool_], backend.page_bytes(shape)})});
  }
  const int64_t size = 2 * std::ssize(settings_.rotary.frequencies);
  rotations_ = backend.allocate(DType::kFloat32, {2 * Step::kMaxTokens, size});
  slots_ = backend.allocate(DType::kInt64, {Step::kMaxTokens});
}

void Geometry::prepare(const Forward& forward) {
  place_tokens(forward);
  plan_parts(forward, forward.step.parts.size());
}

void Geometry::place_tokens(const Forward& forward) {
  table_.clear();
  indices_.clear();
  for (const bool in_ring : {false, true}) {
    if (in_ring && !keeps_tokens()) break;
    for (const Step::Part& part : forward.step.parts) {
      for (int64_t position = part.positions.begin; position < part.positions.end; ++position) {
        settings_.rotary.append(in_ring ? place_in_ring(position) : position, table_);
        if (!in_ring) indices_.push_back(part.slot(pool_, position));
      }
    }
  }
  const int64_t size = rotations_.shape[1];
  const int64_t rows = std::ssize(table_) / size;
  forward.backend.write({table_.data(), DType::kFloat32, {rows, size}},
                        slice(rotations_, 0, {0, rows}));
  step_slots_ = upload(forward.backend, indices_, slots_);
}

void Geometry::start_plan(Plan& plan, const Heads& heads, size_t passes) const {
  plan.heads = heads;
  plan.scale = settings_.scale;
  plan.softcap = settings_.softcap;
  plan.left = recent_keys() - 1;
  plan.page_size = kPageSize;
  plan.most_task_heads = plan.most_task_states = 0;
  plan.positions.clear();
  plan.pages.clear();
  plan.passes.resize(passes);
  for (Pass& pass : plan.passes) pass.requests.clear();
}

void Geometry::plan_parts(const Forward& forward, size_t count) {
  const Step& step = forward.step;
  const int64_t keep = options_.ring.keep;
  start_plan(plan_, heads(), keeps_tokens() ? 2 : 1);
  plan_.positions.resize(step.size() * plan_.passes.size());
  for (const Step::Part& part : std::span(step.parts).first(count)) {
    const auto add = [&](Pass& pass, int64_t first_token, Range keys, int64_t reach) {
      if (keys.empty()) keys = {};
      const int64_t first_page = keys.begin / kPageSize;
      pass.requests.push_back({.first_query = part.first_token,
                               .queries = part.positions.size(),
                               .first_token = first_token,
                               .keys = keys,
                               .first_page = std::ssize(plan_.pages) - first_page,
                               .first_slot = keys.begin,
                               .reach = reach});
      const auto pages = (*part.pages)[pool_].begin();
      plan_.pages.insert(plan_.pages.end(), pages + first_page,
                         pages + ceil_div(keys.end, kPageSize));
    };
    const Range own = part.positions;
    add(plan_.passes.back(), part.first_token, {std::max(keep, own.begin - plan_.left), own.end},
        0);
    if (keeps_tokens()) {
      add(plan_.passes.front(), step.size() + part.first_token, {0, std::min(keep, own.end)},
          settings_.window - recent_keys());
    }
    for (int64_t index = 0; index < own.size(); ++index) {
      int64_t* position = &plan_.positions[part.first_token + index];
      position[0] = own.begin + index;
      if (keeps_tokens()) position[step.size()] = place_in_ring(own.begin + index);
    }
  }
  divide_work(plan_, forward.backend.tiling(settings_.shape), kCacheSchedule, false);
}

}  // namespace foveal
