#include "attention/cache_layout.hpp"
#include "attention/options.hpp"
#include "foveal/plan.hpp"

namespace foveal {
namespace {

Append describe(const Argument& source, const Argument& cache, const CacheLayout& layout,
                std::span<const int64_t> slots, double scale) {
  const Tensor rows = source->rank == 2 ? insert_axis(*source, 1) : *source;
  Argument(source.name(), rows).has_rank(3, "[tokens, KV heads, size]");
  require(rows.shape[0] == std::ssize(slots), source.name(), " has ", rows.shape[0],
          " tokens, but indptr describes ", slots.size());
  check_range("the head size", rows.shape[2], 1, kMaxHeadSize);
  return {.source = Rows(insert_axis(rows, 0), false),
          .cache = layout.view(cache, rows.shape[1], rows.shape[2]),
          .heads = rows.shape[1],
          .page_size = layout.page_size(),
          .slots = slots,
          .factor = static_cast<float>(1 / scale)};
}

}  // namespace

void append_kv(const AppendTensors& tensors, const Tensor& indptr, const PageTable& pages,
               KvLayout layout, const Execution& execution) {
  const Device device = tensors.k.device;
  const Argument k = Argument("k", tensors.k).holds(kStorageTypes, device);
  const Argument v = Argument("v", tensors.v).holds(kStorageTypes, device);
  const Argument k_cache = Argument("k_cache", tensors.k_cache).holds(kStorageTypes, device);
  const Argument v_cache = Argument("v_cache", tensors.v_cache).holds(kStorageTypes, device);
  k_cache.is_apart_from({k, v});
  v_cache.is_apart_from({k, v, k_cache});
  check_positive("k_scale", tensors.k_scale);
  check_positive("v_scale", tensors.v_scale);

  const std::vector<int64_t> offsets = Argument("indptr", indptr).indptr(kMaxQueries);
  require(offsets[0] == 0, "indptr begins at ", offsets[0], ", but must begin at 0");
  CacheLayout cache(pages, layout);
  const auto extents = cache.add("pages", pages, std::ssize(offsets) - 1);
  std::vector<int64_t> slots;
  for (size_t request = 0; request < extents.size(); ++request) {
    const int64_t count = offsets[request + 1] - offsets[request];
    const int64_t length = extents[request].keys;
    require(count <= length, "indptr appends ", count, " tokens to request ", request,
            ", but pages gives it a length of ", length, ", which must include them");
    for (int64_t token = length - count; token < length; ++token) {
      const int64_t page = cache.pages()[extents[request].first_page + token / pages.page_size];
      slots.push_back(page * pages.page_size + token % pages.page_size);
    }
  }

  const Append keys = describe(k, k_cache, cache, slots, tensors.k_scale);
  const Append values = describe(v, v_cache, cache, slots, tensors.v_scale);
  backend_for(device).append(keys, execution);
  backend_for(device).append(values, execution);
}

}  // namespace foveal
