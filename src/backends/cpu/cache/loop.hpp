// Attention over the engine's cache, whose pages need no packing. Pages is FloatPages or BytePages.
//
// A tile is always one page, and each row's sums go in the same order however many rows share a
// register tile. So a token gets the same bits in a prompt, alone, or in any batch.
#pragma once

#include "backends/cpu/attention/states.hpp"
#include "backends/cpu/cache/head_parts.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

template <class Pages>
class CacheLoop {
 public:
  static constexpr CacheKernels kernels() {
    return {kGroupRows, head_bytes, store_tokens, load_key, scratch_bytes, attend, merge};
  }

 private:
  using Query = typename Pages::Query;

  struct Scratch {
    Scratch(const Plan& plan, const Pages& pages, Arena& arena)
        : queries{nullptr, pages.query_stride()},
          keys(arena.take<Range>(plan.most_task_states)),
          total(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
          chunk(arena.take<float>(plan.most_task_states * state_floats(plan.heads))),
          scores{arena.take<float>(kGroupRows * kPageSize), kPageSize},
          weights{arena.take<Element>(kGroupRows * kPageSize), kPageSize},
          values(arena.take<uint32_t>(pages.latent ? pages.value_cells() : 0)) {
      queries.data = arena.take<Query>(plan.most_task_states * queries.stride);
    }

    Matrix<Query> queries;
    Range* keys;  // that each row sees
    float* total;
    float* chunk;
    Matrix<float> scores;
    Matrix<Element> weights;
    uint32_t* values;  // of a latent page
  };

  static int64_t head_bytes(const CacheShape& shape) { return Pages(shape).bytes; }

  static void store_tokens(const HeadParts& keys, const Tensor& values, const int64_t* slots,
                           Range tokens, int64_t head, const Cache& cache) {
    const Pages pages(cache);
    HeadBuffer buffer;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      std::byte* page = pages.page(cache, slots[token] / kPageSize, head);
      const int64_t place = slots[token] % kPageSize;
      for (int part = 0; part < pages.parts; ++part) {
        read_head(keys[part], token, head, token, buffer);
        pages.put_key(buffer, page, part, place);
      }
      if (pages.latent) continue;
      read_head({values}, token, head, token, buffer);
      pages.put_value(buffer, page, place);
    }
  }

  static void load_key(const Cache& cache, int64_t slot, float* out) {
    const Pages pages(cache);
    HeadBuffer buffer;
    for (int part = 0; part < pages.parts; ++part) {
      pages.get_key(pages.page(cache, slot / kPageSize, 0), part, slot % kPageSize, buffer);
      std::memcpy(out + part * pages.sizes[0], buffer.data(), pages.sizes[part] * sizeof(float));
    }
  }

  static int64_t scratch_bytes(const Plan& plan, const CacheShape& shape) {
    Arena arena;
    const Scratch scratch(plan, Pages(shape), arena);
    return arena.used();
  }

  static void attend(const CacheRun& run, const Task& task, std::byte* memory, Worker worker) {
    CacheLoop(run, task, Arena(memory)).attend_task(worker);
  }

  static void merge(const CacheRun& run, const Task& task) {
    const CacheLoop loop(run, task, Arena());
    loop.for_each_row([&](int64_t index, int64_t query, int64_t head) {
      loop.conclude(query, head, join_chunks(run, loop.softmax_, task, index));
    });
  }

  CacheLoop(const CacheRun& run, const Task& task, Arena arena)
      : run_(run),
        task_(task),
        request_(run.pass.requests[task.request]),
        pages_(run.cache),
        scratch_(run.plan, pages_, arena),
        softmax_(run.plan.heads, run.plan.softcap != 0 ? 1 : static_cast<float>(run.plan.scale)),
        groups_(ceil_div(task.states(), kGroupRows)) {}

  template <class Visitor>
  void for_each_row(const Visitor& visit) const {
    for_each_state(run_.plan, task_, {0, task_.states()}, visit);
  }

  void conclude(int64_t query, int64_t head, float* state) const {
    state = join_passes(run_, softmax_, request_, query, head, state);
    if (state == nullptr) return;
    pages_.restore_values(state);
    softmax_.finish(state, run_.problem, 0, head, request_.first_query + query);
  }

  void attend_task(Worker worker) {
    HeadBuffer buffer;
    for_each_row([&](int64_t index, int64_t query, int64_t head) {
      scratch_.keys[index] = run_.plan.visible_keys(request_, query);
      for (int part = 0; part < pages_.parts; ++part) {
        read_head(run_.queries[part], request_.first_query + query, head,
                  request_.first_token + query, buffer);
        pages_.put_query(buffer, part, scratch_.queries[index]);
      }
    });
    const Range chunks = request_.chunks(task_.keys);
    const int64_t stride = softmax_.stride();
    if (task_.split()) {
      for (int64_t index = 0; index < chunks.size() && !worker.interrupted(); ++index) {
        attend_chunk(chunks.begin + index,
                     run_.split_states + (task_.first_state + index * task_.states()) * stride);
      }
      return;
    }
    attend_chunk(chunks.begin, scratch_.total);
    for (int64_t chunk = chunks.begin + 1; chunk < chunks.end && !worker.interrupted(); ++chunk) {
      attend_chunk(chunk, scratch_.chunk);
      for (int64_t offset = 0; offset < task_.states() * stride; offset += stride) {
        softmax_.merge(scratch_.total + offset, scratch_.chunk + offset);
      }
    }
    for_each_row([&](int64_t index, int64_t query, int64_t head) {
      conclude(query, head, scratch_.total + index * stride);
    });
  }

  std::byte* page_at(int64_t position) const {
    return pages_.page(run_.cache, run_.plan.pages[request_.first_page + position / kPageSize],
                       task_.heads.begin);
  }

  void attend_chunk(int64_t chunk, float* states) {
    softmax_.clear(states, task_.states());
    const Range keys =
        task_.keys.intersect(Range{0, request_.chunk_size}.shift(chunk * request_.chunk_size));
    for (int64_t origin = round_down(keys.begin, kPageSize); origin < keys.end;
         origin += kPageSize) {
      start_prefetch(origin + kPageSize);
      std::byte* page = page_at(origin);
      if (pages_.latent) pages_.transpose(page, scratch_.values, prefetcher_);
      for_each_group([&](int64_t first, auto rows) {
        attend_rows(first, rows, origin, page, {states, softmax_.stride()});
      });
    }
  }

  /// Spreads the fetching of the page at `origin` over the work on the one before it.
  void start_prefetch(int64_t origin) {
    prefetcher_ = {};
    if (origin >= task_.keys.end) return;
    const int64_t lines = ceil_div(pages_.bytes, kStreams * kCacheLine);
    stripes_[0].bytes = lines * kCacheLine;
    auto end = reinterpret_cast<uintptr_t>(page_at(origin));
    for (uintptr_t& stream : stripes_[0].ends) stream = end += lines * kCacheLine;
    const int64_t loads = (pages_.steps[0] + pages_.steps[1]) * kPageSize + pages_.value_cells();
    prefetcher_ = {stripes_.data(), lines, ceil_div(groups_ * loads, kTileStrips * kLanes)};
  }

  /// Calls visit(first row, count). For vector registers the count is a constant.
  template <class Visitor>
  FOVEAL_INLINE void for_each_group(const Visitor& visit) const {
    const int64_t rows = task_.states();
    if constexpr (kMatrixUnit) {
      for (int64_t row = 0; row < rows; row += kGroupRows) {
        visit(row, std::min<int64_t>(rows - row, kGroupRows));
      }
    } else {
      const int64_t least = rows / groups_;
      const int64_t longer = rows % groups_;
      for (int64_t group = 0, row = 0; group < groups_; ++group) {
        with_constant<kGroupRows>(least + (group < longer ? 1 : 0), [&](auto count) {
          visit(row, count);
          row += count();
        });
      }
    }
  }

  template <class Count>
  [[gnu::noinline]] void attend_rows(int64_t first, Count rows, int64_t origin, std::byte* page,
                                     Matrix<float> states) {
    const Range* keys = scratch_.keys + first;  // both ends rise from row to row
    const Range seen = keys[0].hull(keys[rows - 1]).shift(-origin).intersect({0, kPageSize});
    if (seen.empty()) return;
    states = states.from(first);
    const Matrix<float> scores = scratch_.scores;
    const Matrix<Element> weights = scratch_.weights;
    pages_.score(scratch_.queries.from(first), rows, page, scores, prefetcher_);
    if (run_.plan.softcap != 0) cap(scores.data, rows * kPageSize);
    if (keys[rows - 1].begin > origin || keys[0].end < origin + kPageSize) {
      for (int row = 0; row < rows; ++row) hide_others(keys[row].shift(-origin), scores[row]);
    }
    const Softmax softmax = softmax_;  // a copy stays in registers across the stores
    for (int row = 0; row < rows; ++row) {
      softmax.weigh(scores[row], {0, kPageSize}, states[row], weights[row]);
    }
    pages_.accumulate(weights, rows, page, scratch_.values, seen, states, prefetcher_);
  }

  void cap(float* scores, int64_t count) const {
    const auto scale = static_cast<float>(run_.plan.scale);
    const float cap = run_.plan.softcap;
    for (int64_t index = 0; index < count; index += kLanes) {
      store(scores + index, soft_cap(load(scores + index) * scale, cap, 1 / cap));
    }
  }

  static void hide_others(Range seen, float* scores) {
    const auto begin = static_cast<float>(seen.begin);
    const auto end = static_cast<float>(seen.end);
    for (int64_t place = 0; place < kPageSize; place += kLanes) {
      const Float places = lane_numbers() + static_cast<float>(place);
      const Int inside = (places >= begin) & (places < end);
      store(scores + place, inside != 0 ? load(scores + place) : splat(-kInfinity));
    }
  }

  const CacheRun& run_;
  const Task& task_;
  const Request& request_;
  Pages pages_;
  const Scratch scratch_;
  const Softmax softmax_;
  const int64_t groups_;  // of rows
  std::array<Stripe, 2> stripes_{};
  Prefetcher prefetcher_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
