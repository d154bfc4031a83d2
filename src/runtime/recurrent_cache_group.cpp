#include "runtime/recurrent_cache_group.hpp"

namespace foveal::engine {
namespace {

static_assert(kDeltaChunk == kPageSize);

int32_t word(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace

// One snapshot to spare serves a next turn whose template has rewritten the end of this prompt.
RecurrentCacheGroup::RecurrentCacheGroup(const Key& key, Placer& placer)
    : key(key),
      snapshot_pool_(placer.pool({.window = kPageSize + 1, .slack = kPageSize})),
      log_pool_(placer.pool({.window = 1, .slack = 0})),
      all_links_(placer.allocate(DType::kInt32, {Batch::kMaxTokens, key.taps + 2})) {}

RecurrentCacheGroup::State RecurrentCacheGroup::allocate_layer(Placer& placer) const {
  const int64_t snapshots = placer.pages(snapshot_pool_);
  const int64_t logs = placer.pages(log_pool_);
  require(std::max(snapshots, logs) * kPageSize < INT32_MAX / 4, "the cache has too many pages");
  const auto floats = [&](size_t pool, std::initializer_list<int64_t> shape) {
    return placer.allocate_pages(pool, DType::kFloat32, shape);
  };
  State state{.tails = floats(snapshot_pool_, {snapshots * (key.taps - 1), key.channels()}),
              .recent = floats(log_pool_, {logs * kPageSize, key.channels()})};
  if (key.heads == 0) return state;
  state.states = floats(snapshot_pool_, {snapshots, key.heads, key.key_size, key.value_size});
  state.logs =
      floats(log_pool_, {logs, key.heads, 1, delta_log_floats(key.key_size, key.value_size)});
  placer.footprint.layer_operations += 6 * key.key_size * key.values();
  return state;
}

Tensor RecurrentCacheGroup::convolve(const Forward& forward, const Tensor& x, const Tensor& taps,
                                     const State& state, bool silu) const {
  const Tensor out = forward.take(key.channels());
  const auto convolve_rows = [&](Range rows) {
    forward.run({"convolution"}, [&](ModelBackend& backend) {
      backend.convolve({slice(x, 0, rows), taps, slice(links_, 0, rows), state.recent, state.tails,
                        slice(out, 0, rows), silu});
    });
  };
  const Range branches{forward.batch->first_branch_row(), forward.batch->size()};
  convolve_rows({0, branches.begin});
  forward.fork_pages(log_pool_, state.recent, kPageSize);
  if (!branches.empty()) convolve_rows(branches);
  return out;
}

Tensor RecurrentCacheGroup::recall(const Forward& forward, DeltaProblem problem,
                                   const State& state) const {
  const Tensor out = forward.take(key.values());
  problem.out = heads_of(out, key.heads, key.value_size);
  for (Tensor* each :
       {&problem.q, &problem.k, &problem.v, &problem.log_decay, &problem.beta, &problem.out}) {
    std::swap(each->shape[0], each->shape[1]);
    std::swap(each->strides[0], each->strides[1]);
    *each = insert_axis(*each, 0);
  }
  const size_t branches = forward.batch->branches().size();  // each is one job
  problem.jobs = std::span(jobs_).first(jobs_.size() - branches);
  problem.states = state.states;
  problem.logs = state.logs;
  problem.tiled = key.tiled;
  const auto floats = static_cast<double>(key.key_size * key.values());  // of a state
  forward.run({"delta rule", DType::kFloat32, 6 * floats * static_cast<double>(out.shape[0]),
               4 * floats * static_cast<double>(forward.batch->sequences.size())},
              [&](ModelBackend& backend) { backend.apply_delta_rule(problem); });
  if (branches == 0) return out;
  forward.fork_pages(log_pool_, state.logs);
  problem.jobs = std::span(jobs_).last(branches);
  forward.run({"delta rule"}, [&](ModelBackend& backend) { backend.apply_delta_rule(problem); });
  return out;
}

void RecurrentCacheGroup::prepare(const Forward& forward) {
  jobs_.clear();
  words_.clear();
  for (const Batch::Sequence& sequence : forward.batch->sequences) {
    const int64_t first_row = sequence.trunk < 0 ? 0 : forward.batch->first_branch_row();
    const PageList& snapshots = sequence.pages[snapshot_pool_];
    const int64_t first_page = sequence.cached / kPageSize;
    for (int64_t page = first_page; page * kPageSize < sequence.indices().end; ++page) {
      const Range own = sequence.indices().intersect(Range{0, kPageSize}.shift(page * kPageSize));
      // Nothing goes back into a page that one batch has filled: draft tokens are far fewer.
      const DeltaJob job{
          .round = word(page - first_page),
          .batch = 0,
          .first_token = word(sequence.rows.begin + own.begin - sequence.cached),
          .tokens = word(own.size()),
          .first_place = word(own.begin % kPageSize),
          .from_state = page > 0 ? word(snapshots[page - 1]) : -1,
          .to_state = own.end % kPageSize == 0 ? word(snapshots[page]) : -1,
          .log = own.size() < kPageSize ? word(sequence.pages[log_pool_][page]) : -1};
      jobs_.push_back(job);
      for (int64_t index = own.begin; index < own.end; ++index)
        link(sequence, index, job, first_row);
    }
  }
  links_ = forward.upload(words_, all_links_);
}

void RecurrentCacheGroup::link(const Batch::Sequence& sequence, int64_t index, const DeltaJob& job,
                               int64_t first_row) {
  const PageList& logs = sequence.pages[log_pool_];
  const int64_t kept = key.taps - 1;
  const int64_t page_begin = round_down(sequence.cached, kPageSize);
  const auto add = [&](Convolution::Source source, int64_t row) {
    words_.push_back(word(4 * row + source));
  };
  for (int64_t seen = index - kept; seen <= index; ++seen) {
    if (seen < 0) {
      add(Convolution::kZeros, 0);
    } else if (seen >= sequence.cached) {
      add(Convolution::kStep, sequence.rows.begin - first_row + seen - sequence.cached);
    } else if (seen >= page_begin) {
      add(Convolution::kRecent, logs.slot(seen));
    } else {
      const int64_t snapshot = sequence.pages[snapshot_pool_][seen / kPageSize];
      add(Convolution::kTails, (snapshot + 1) * kept - (page_begin - seen));
    }
  }
  words_.push_back(job.log < 0 ? -1 : word(logs.slot(index)));
  words_.push_back((index + 1) % kPageSize == 0 ? word(job.to_state * kept) : -1);
}

}  // namespace foveal::engine
