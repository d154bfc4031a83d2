#include "engine/memory.hpp"

#include "core/error.hpp"
#include "runtime/batch.hpp"

namespace foveal::engine {
namespace {

int64_t most_pages(const Footprint::Pool& pool, const Capacity& capacity) {
  return capacity.layer_cache_bytes / std::max<int64_t>(pool.layer_page_bytes, 1);
}

bool layers_hold(const Footprint& footprint, int64_t length, const Capacity& capacity) {
  return std::ranges::all_of(footprint.pools, [&](const Footprint::Pool& pool) {
    return pool.pages(length) <= most_pages(pool, capacity);
  });
}

int64_t longest_context(const Footprint& footprint, int64_t longest, int64_t bytes,
                        const Capacity& capacity) {
  if (footprint.cache_bytes(longest) <= bytes && layers_hold(footprint, longest, capacity))
    return longest;
  // Window layers get room for a few more sequences than the one that the others can hold whole.
  int64_t spare = 0;
  for (const Footprint::Pool& pool : footprint.pools) {
    if (pool.window < longest && footprint.pools.size() > 1) spare += bytes / 8;
  }
  Range lengths{1, longest + 1};
  while (lengths.size() > 1) {
    const int64_t middle = lengths.begin + lengths.size() / 2;
    const bool fits = middle <= kPageSize || (footprint.cache_bytes(middle) + spare <= bytes &&
                                              layers_hold(footprint, middle, capacity));
    (fits ? lengths.begin : lengths.end) = middle;
  }
  return lengths.begin;
}

}  // namespace

MemoryPlan plan_memory(const Footprint& footprint, const EngineOptions& options, int64_t longest,
                       const Capacity& capacity) {
  const int64_t free_bytes = capacity.free_bytes;
  const int64_t shortest = options.context.value_or(options.ring ? longest : 1);
  const int64_t least_cache = footprint.cache_bytes(shortest);
  const int64_t tokens = options.ring.value_or(options.context.value_or(kPageSize));
  require(options.cache_bytes.value_or(least_cache) >= least_cache, "cache_bytes is ",
          options.cache_bytes.value_or(0), " bytes, but a context of ", tokens, " tokens needs ",
          least_cache);

  if (!layers_hold(footprint, shortest, capacity)) {
    fail(ErrorCode::kOutOfMemory, "a context of ", tokens, " tokens needs more than the ",
         capacity.layer_cache_bytes, " bytes that one layer's cache can have on this device");
  }

  const int64_t mappable = capacity.maps_weights ? footprint.expert_bytes : 0;
  const int64_t fixed = footprint.weight_bytes - mappable + footprint.working_bytes();
  if (fixed + least_cache > free_bytes) {
    fail(ErrorCode::kOutOfMemory, "the model needs ", fixed + least_cache, " bytes of memory, but ",
         free_bytes, " are available (",
         mappable > 0 ? "weights apart from the experts: " : "weights: ",
         footprint.weight_bytes - mappable, ", activations: ", footprint.working_bytes(),
         ", a cache of ", tokens, " tokens: ", least_cache, ")");
  }
  MemoryPlan plan{.activation_bytes = footprint.activation_bytes};
  const int64_t wanted_cache =
      options.cache_bytes.value_or(std::max(least_cache, footprint.cache_bytes(2048)));
  plan.experts_mapped = mappable > 0 && fixed + mappable + wanted_cache > free_bytes / 20 * 19;
  // Mapped experts live in the system's file cache, which needs most of what is left.
  const int64_t usual =
      plan.experts_mapped ? (free_bytes - fixed) / 4 : (free_bytes - fixed - mappable) / 4 * 3;
  const int64_t bytes = options.cache_bytes.value_or(
      std::max(std::min(usual, capacity.usual_cache_bytes), least_cache));
  if (!options.cache_bytes && capacity.commits_lazily) plan.shared_cache_bytes = bytes;
  plan.context = options.context.value_or(longest_context(footprint, longest, bytes, capacity));

  // What one whole sequence leaves goes to all pools alike.
  const int64_t more = (bytes - footprint.cache_bytes(plan.context)) /
                       std::max<int64_t>(footprint.cache_bytes(1), 1);
  for (const Footprint::Pool& pool : footprint.pools) {
    const int64_t least = pool.pages(plan.context);
    const int64_t step = 2 * Batch::kMaxTokens / kPageSize;
    plan.pages.push_back(
        std::min({least + more, Batch::kMaxOutputs * (least + step), most_pages(pool, capacity)}));
  }
  return plan;
}

MemoryPlan plan_memory(const Footprint& footprint, const EngineOptions& options, int64_t longest,
                       const Capacity& device, const Capacity& host) {
  EngineOptions usual = options;
  usual.cache_bytes.reset();
  const MemoryPlan on_host = plan_memory(footprint.on_host(), usual, longest, host);
  MemoryPlan plan = plan_memory(footprint.on_device(), usual, longest, device);
  plan.host_activation_bytes = on_host.activation_bytes;
  plan.experts_mapped = on_host.experts_mapped;
  plan.context = std::min(plan.context, on_host.context);
  std::ranges::transform(plan.pages, on_host.pages, plan.pages.begin(), std::ranges::min);
  if (!options.cache_bytes) return plan;

  const Capacity ample{.free_bytes = INT64_MAX, .layer_cache_bytes = device.layer_cache_bytes};
  const MemoryPlan asked = plan_memory(footprint, options, longest, ample);
  plan.context = asked.context;
  plan.pages = asked.pages;
  return plan;
}

}  // namespace foveal::engine
