// See gpu/delta_rounds.hpp.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"

namespace foveal::cuda {
namespace {

constexpr int kChunk = kDeltaChunk;
constexpr int kTeam = 4;  // lanes that share a column of the state, by taking turns at its quads

FOVEAL_DEVICE int padded(int size) { return (size + 15) / 16 * 16; }

FOVEAL_DEVICE float* record_of(const DeltaArguments& given, int64_t task, int token) {
  return given.records + (task * given.longest + token) *
                             (2 * padded(given.k.size) + 4 + (given.chunked ? 2 * kChunk : 0));
}

FOVEAL_DEVICE void prepare_vector(const View& view, std::byte* row, bool normalizes, float scale,
                                  float* out) {
  float squares = 0;
  for (int feature = lane(); feature < view.size; feature += 32) {
    squares += read(view, row, feature) * read(view, row, feature);
  }
  if (normalizes) scale /= sqrtf(warp_sum(squares) + kDeltaEpsilon);
  for (int feature = lane(); feature < padded(view.size); feature += 32) {
    out[feature] = feature < view.size ? read(view, row, feature) * scale : 0;
  }
}

/// A warp for each record.
FOVEAL_KERNEL void prepare(FOVEAL_ARGUMENTS DeltaArguments given) {
  const int64_t task = global_warp() / given.longest;
  const auto own = static_cast<int>(global_warp() % given.longest);
  if (task >= int64_t{given.job_count} * given.heads) return;
  const DeltaJob job = given.jobs[task / given.heads];
  if (own >= job.tokens) return;
  const auto head = static_cast<int>(task % given.heads);
  const int key_head =
      given.tiled ? head % given.key_heads : head / (given.heads / given.key_heads);
  const int token = job.first_token + own;
  const int size = padded(given.k.size);
  float* record = record_of(given, task, own);
  prepare_vector(given.k, row_of(given.k, job.batch, key_head, token), given.normalizes, 1, record);
  prepare_vector(given.q, row_of(given.q, job.batch, key_head, token), given.normalizes,
                 given.scale, record + size);
  if (lane() > 0) return;
  float log_decay = read(given.log_decay.dtype, row_of(given.log_decay, job.batch, head, token));
  float beta = read(given.beta.dtype, row_of(given.beta, job.batch, head, token));
  if (given.gates) {
    const float x = log_decay + given.gates[2 * head + 1];
    const float step = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    log_decay = given.gates[2 * head] * step;
    beta = given.only_adds ? step : 1 / (1 + expf(-beta));
  }
  record[2 * size] = expf(log_decay);
  record[2 * size + 1] = beta;
}

/// A lane's part of one column.
template <int kQuads>
class Column {
 public:
  FOVEAL_DEVICE explicit Column(int size) : size_(size) {}

  /// Calls visit(row, value).
  template <class Visit>
  FOVEAL_DEVICE void for_each(const Visit& visit) {
#pragma unroll
    for (int index = 0; index < 4 * kQuads; ++index) {
      const int row = index / 4 * 4 * kTeam + lane() % kTeam * 4 + index % 4;
      if (index / 4 * 4 * kTeam < size_) visit(row, values_[index]);
    }
  }

  FOVEAL_DEVICE float dot(const float* vector) {
    float sums[2] = {};
    for_each([&](int row, float value) { sums[row % 2] += vector[row] * value; });
    const float sum = sums[0] + sums[1];
    const float pair = sum + shuffle_xor(sum, 1);
    return pair + shuffle_xor(pair, 2);
  }

  FOVEAL_DEVICE void update(float decay, const float* key, float change) {
    for_each([&](int row, float& value) { value = fmaf(key[row], change, value * decay); });
  }

 private:
  int size_;
  float values_[4 * kQuads] = {};
};

template <int kQuads>
FOVEAL_KERNEL void recur(FOVEAL_ARGUMENTS DeltaArguments given) {
  constexpr int kColumns = kThreads / kTeam;
  const int blocks = (given.v.size + kColumns - 1) / kColumns;
  const int64_t task = block_index() / blocks;
  const DeltaJob job = given.jobs[task / given.heads];
  const int64_t head = task % given.heads;
  const int wanted = static_cast<int>(block_index() % blocks) * kColumns + thread_index() / kTeam;
  const bool present = wanted < given.v.size;
  const int column = present ? wanted : 0;  // the others only keep their warp company
  const int size = padded(given.k.size);
  const int entry_size = size + padded(given.v.size) + 4;
  float* log = job.log < 0 ? nullptr : &as<float>(row_of(given.logs, job.log, head, 0));
  const auto stored = [&](int index, int row) -> float& {
    return as<float>(row_of(given.states, index, head, row) + column * given.states.strides[3]);
  };

  Column<kQuads> state(size);
  state.for_each([&](int row, float& value) {
    if (job.from_state >= 0 && present && row < given.k.size) value = stored(job.from_state, row);
  });
  for (int place = 0; place < job.first_place; ++place) {
    const float* entry = log + place * entry_size;
    state.update(entry[entry_size - 4], entry, entry[size + column]);
  }
  for (int own = 0; own < job.tokens; ++own) {
    const float* record = record_of(given, task, own);
    const int token = job.first_token + own;
    const float decay = record[2 * size];
    const float value = read(given.v, row_of(given.v, job.batch, head, token), column);
    const float change =
        record[2 * size + 1] * (given.only_adds ? value : value - decay * state.dot(record));
    state.update(decay, record, change);
    const float result = state.dot(record + size);
    float* entry = log + (log ? (job.first_place + own) * entry_size : 0);
    if (present && lane() % kTeam == 0) {
      write(given.out.dtype,
            row_of(given.out, job.batch, head, token) + column * given.out.strides[3], result);
      if (log) entry[size + column] = change;
    }
    if (log == nullptr || block_index() % blocks > 0) continue;
    for (int row = thread_index(); row < size; row += kThreads) entry[row] = record[row];
    if (thread_index() == 0) entry[entry_size - 4] = decay;
  }
  state.for_each([&](int row, float value) {
    if (job.to_state >= 0 && present && row < given.k.size) stored(job.to_state, row) = value;
  });
}

/// A thread for each token and each earlier one, to whose record it adds two factors.
FOVEAL_KERNEL void relate_pairs(FOVEAL_ARGUMENTS DeltaArguments given) {
  const int64_t task = global_thread() / (kChunk * kChunk);
  const auto earlier = static_cast<int>(global_thread() % kChunk);
  const auto later = static_cast<int>(global_thread() / kChunk % kChunk);
  if (earlier > later || later >= given.jobs[task / given.heads].tokens) return;
  const int size = padded(given.k.size);
  float* record = record_of(given, task, earlier);
  const float* other = record_of(given, task, later);
  float recalled = 0;
  float seen = 0;
  for (int first = 0; first < size; first += 4) {
    const float4 key = *reinterpret_cast<const float4*>(record + first);
    recalled += dot(key, *reinterpret_cast<const float4*>(other + first));
    seen += dot(key, *reinterpret_cast<const float4*>(other + size + first));
  }
  float kept = 1;
  for (int token = earlier + 1; token <= later; ++token)
    kept *= record_of(given, task, token)[2 * size];
  record[2 * size + 4 + later] = given.only_adds ? 0 : other[2 * size + 1] * kept * recalled;
  record[2 * size + 4 + kChunk + later] = kept * seen;
}

/// A block has some columns of a task's state, and a thread half of those for one token.
class Chunk {
 public:
  static constexpr int kOwn = 8;
  static constexpr int kColumns = kOwn * kThreads / kChunk;
  struct Shared {
    float state[kMaxDeltaSize][kColumns];
    float updates[kChunk][kColumns];
    float decays[kChunk];
  };

  FOVEAL_DEVICE explicit Chunk(const DeltaArguments& given) : given_(given) {}

  FOVEAL_DEVICE void run() {
    for (int index = thread_index(); index < size_ * kColumns; index += kThreads) {
      const int row = index / kColumns;
      const bool present = job_.from_state >= 0 && has(row, index % kColumns);
      shared_.state[row][index % kColumns] =
          present ? stored(job_.from_state, row, index % kColumns) : 0;
    }
    if (thread_index() < job_.tokens)
      shared_.decays[thread_index()] = record(thread_index())[2 * size_];
    sync_block();
    solve();
    if (job_.to_state >= 0) leave_state();
  }

 private:
  FOVEAL_DEVICE const float* record(int token) const { return record_of(given_, task_, token); }
  FOVEAL_DEVICE bool has(int row, int column) const {
    return row < given_.k.size && first_column_ + column < given_.v.size;
  }
  FOVEAL_DEVICE float& stored(int index, int row, int column) const {
    return as<float>(row_of(given_.states, index, head_, row) +
                     (first_column_ + column) * given_.states.strides[3]);
  }
  FOVEAL_DEVICE void add(float (&sums)[kOwn], float factor, const float* columns) const {
#pragma unroll
    for (int own = 0; own < kOwn; ++own) sums[own] += factor * columns[first_own_ + own];
  }

  FOVEAL_DEVICE void solve() const {
    const int token = smaller(thread_index() % kChunk, job_.tokens - 1);
    const bool present = token == thread_index() % kChunk;
    const float* key = record(token);
    float update[kOwn] = {};
    float result[kOwn] = {};
#pragma unroll 4
    for (int row = 0; row < size_; ++row) {
      add(update, key[row], shared_.state[row]);
      add(result, key[size_ + row], shared_.state[row]);
    }
    float kept = 1;
    for (int each = 0; each <= token; ++each) kept *= shared_.decays[each];
    std::byte* values = row_of(given_.v, job_.batch, head_, job_.first_token + token);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      const float value =
          read(given_.v, values, smaller(first_column_ + first_own_ + own, given_.v.size - 1));
      update[own] = key[2 * size_ + 1] * (given_.only_adds ? value : value - kept * update[own]);
      result[own] *= kept;
    }

    for (int earlier = 0; earlier < job_.tokens; ++earlier) {
      const float* factors = record(smaller(earlier, token)) + 2 * size_ + 4 + token;
      const float recalled = factors[0];
      const float seen = factors[kChunk];
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        if (present && token == earlier) shared_.updates[token][first_own_ + own] = update[own];
      }
      sync_block();
      if (token < earlier) continue;
      add(update, -recalled, shared_.updates[earlier]);
      add(result, seen, shared_.updates[earlier]);
    }
    std::byte* out = row_of(given_.out, job_.batch, head_, job_.first_token + token);
#pragma unroll
    for (int own = 0; own < kOwn; ++own) {
      if (!present || !has(0, first_own_ + own)) break;
      write(given_.out.dtype, out + (first_column_ + first_own_ + own) * given_.out.strides[3],
            result[own]);
    }
  }

  FOVEAL_DEVICE void leave_state() const {
    for (int row = thread_index() % kChunk; row < given_.k.size; row += kChunk) {
      float sums[kOwn] = {};
      float kept = 1;
#pragma unroll 4
      for (int token = job_.tokens - 1; token >= 0; --token) {
        add(sums, kept * record(token)[row], shared_.updates[token]);
        kept *= shared_.decays[token];
      }
      add(sums, kept, shared_.state[row]);
#pragma unroll
      for (int own = 0; own < kOwn; ++own) {
        if (has(row, first_own_ + own)) stored(job_.to_state, row, first_own_ + own) = sums[own];
      }
    }
  }

  const DeltaArguments& given_;
  Shared& shared_ = as<Shared>(shared_memory());
  const int blocks_ = (given_.v.size + kColumns - 1) / kColumns;
  const int64_t task_ = block_index() / blocks_;
  const DeltaJob job_ = given_.jobs[task_ / given_.heads];
  const int64_t head_ = task_ % given_.heads;
  const int size_ = padded(given_.k.size);
  const int first_column_ = static_cast<int>(block_index() % blocks_) * kColumns;
  const int first_own_ = thread_index() / kChunk * kOwn;  // from that
};

FOVEAL_KERNEL void solve_chunk(FOVEAL_ARGUMENTS DeltaArguments given) { Chunk(given).run(); }

}  // namespace

void run_delta(const DeltaArguments& arguments, void* stream) {
  const int64_t tasks = int64_t{arguments.job_count} * arguments.heads;
  launch(prepare, warps_for(tasks * arguments.longest, stream), arguments);
  if (arguments.chunked) {
    launch(relate_pairs, threads_for(tasks * kChunk * kChunk, stream), arguments);
    return launch(
        solve_chunk,
        {tasks * ceil_div(arguments.v.size, Chunk::kColumns), stream, sizeof(Chunk::Shared)},
        arguments);
  }
  launch(arguments.k.size <= 128 ? recur<8> : recur<16>,
         {tasks * ceil_div(arguments.v.size, kThreads / kTeam), stream}, arguments);
}

}  // namespace foveal::cuda
