// How the attention loop reads the engine's KV cache, whose pages need no packing. Pages is
// FloatPages or BytePages.
//
// A tile is always one page, and each row's sums go in the same order however many rows share a
// register tile. So a token gets the same bits in a prompt, alone, or in any batch.
#pragma once

#include "backends/cpu/attention/loop.hpp"
#include "backends/cpu/kv_cache/head_parts.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

template <class Pages>
class PageReader {
 public:
  static constexpr int kRows = kGroupRows;

  PageReader(const Plan& plan, bool latent, Arena& arena)
      : pages_({.heads = plan.heads, .latent = latent}),
        queries_{arena.take<Query>(plan.most_task_states * pages_.query_stride()),
                 pages_.query_stride()},
        transposed_(arena.take<uint32_t>(latent ? pages_.value_cells() : 0)) {}

  static Range group(Range rows, int64_t index, int64_t count) {
    return row_group(rows, index, count);
  }
  static int64_t tile_keys() { return kPageSize; }
  static Range span(Range /*places*/) { return {0, kPageSize}; }
  static void restore(const Heads& heads, float* state) { Pages::restore(state, heads.value_size); }

  void load_queries(const AttentionRun& run, const Task& task, const Tile& /*first_tile*/) {
    const Request& request = run.pass.requests[task.request];
    HeadBuffer buffer;
    const int64_t lead = ceil_div(kHeadsAhead, run.plan.group_size());
    for_each_state(
        run.plan, task, {0, task.states()}, [&](int64_t row, int64_t query, int64_t head) {
          for (int part = 0; part < pages_.parts; ++part) {
            prefetch_head(run.cache->queries[part].x, request.first_query + query + lead, head);
            read_head(run.cache->queries[part], request.first_query + query, head,
                      request.first_token + query, buffer);
            pages_.put_query(buffer, part, queries_[row]);
          }
        });
  }

  /// Spreads the fetching of the next page over the work on this one. A task has one head.
  void look_ahead(const AttentionRun& run, const Task& task, const Tile& next, int64_t groups) {
    prefetcher_ = {};
    if (next.keys().empty()) return;
    fetch(page_of(run, next, task.heads.begin), pages_.bytes, steps_for(groups));
  }

  void load_tile(const AttentionRun& run, const Tile& tile, int64_t head) {
    page_ = page_of(run, tile, head);
    if (pages_.latent) pages_.transpose(page_, transposed_, prefetcher_);
  }

  void score(Range rows, Range /*span*/, Matrix<float> scores) {
    with_rows(rows.size(), [&](auto count) {
      pages_.score(queries_.from(rows.begin), count, page_, scores, prefetcher_);
    });
  }

  void accumulate(Matrix<Element> weights, int64_t rows, Range places, Matrix<float> states) {
    with_rows(rows, [&](auto count) {
      pages_.accumulate(weights, count, page_, transposed_, places, states, prefetcher_);
    });
  }

 protected:
  using Query = typename Pages::Query;

  void fetch(const std::byte* page, int64_t bytes, int64_t steps) {
    const auto first = reinterpret_cast<intptr_t>(page);
    stripes_[0] = Stripe::over({first, first + bytes});
    prefetcher_ = {stripes_.data(), ceil_div(bytes, Stripe::kStepBytes),
                   std::max<int64_t>(steps, 1)};
  }

  /// That so many groups of rows take over a page.
  int64_t steps_for(int64_t groups) const {
    const int64_t loads = (pages_.steps[0] + pages_.steps[1]) * kPageSize + pages_.value_cells();
    return ceil_div(groups * loads, kTileStrips * kLanes);
  }

  std::byte* page_of(const AttentionRun& run, const Tile& tile, int64_t head) const {
    return pages_.page(run.cache->cache, tile.runs()[0].page, head);
  }

  /// For vector registers the count is a constant.
  template <class Visitor>
  FOVEAL_INLINE static void with_rows(int64_t rows, const Visitor& visit) {
    if constexpr (kMatrixUnit) {
      visit(rows);
    } else {
      with_constant<kRows>(rows, visit);
    }
  }

  Pages pages_;
  Matrix<Query> queries_;
  uint32_t* transposed_;  // the values of a latent page
  std::byte* page_ = nullptr;
  std::array<Stripe, 2> stripes_{};
  Prefetcher prefetcher_;
};

template <class Pages>
void store_tokens(const HeadParts& keys, const Tensor& values, const int64_t* slots, Range tokens,
                  int64_t head, const KvCache& cache) {
  const Pages pages(cache);
  HeadBuffer buffer;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    std::byte* page = pages.page(cache, slots[token] / kPageSize, head);
    const int64_t place = slots[token] % kPageSize;
    for (int part = 0; part < pages.parts; ++part) {
      prefetch_head(keys[part].x, token + kHeadsAhead, head);
      read_head(keys[part], token, head, token, buffer);
      pages.put_key(buffer, page, part, place);
    }
    if (pages.latent) continue;
    prefetch_head(values, token + kHeadsAhead, head);
    read_head({values}, token, head, token, buffer);
    pages.put_value(buffer, page, place);
  }
}

template <class Pages>
void load_key(const KvCache& cache, int64_t slot, float* out) {
  const Pages pages(cache);
  HeadBuffer buffer;
  for (int part = 0; part < pages.parts; ++part) {
    pages.get_key(pages.page(cache, slot / kPageSize, 0), part, slot % kPageSize, buffer);
    std::memcpy(out + part * pages.sizes[0], buffer.data(), pages.sizes[part] * sizeof(float));
  }
}

template <class Pages, class Reader = PageReader<Pages>>
inline constexpr KvCacheKernels kKvCacheKernels{
    {kGroupRows, [](const Plan& plan) { return thread_bytes<Reader>(plan, /*latent=*/true); },
     [](const AttentionRun& run, const Task& task, std::byte* memory, Worker worker) {
       Loop<Reader>(run, task, Arena(memory), run.cache->cache.latent).run(worker);
     },
     merge<Reader>},
    [](const KvCacheShape& shape) { return Pages(shape).bytes; },
    store_tokens<Pages>,
    load_key<Pages>};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
