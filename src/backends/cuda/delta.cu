// See gpu/delta_rounds.hpp.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"

namespace foveal::cuda {
namespace {

constexpr int kTeam = 4;  // lanes that share a column of the state, by taking turns at its quads

FOVEAL_DEVICE int padded(int size) { return (size + 15) / 16 * 16; }

FOVEAL_DEVICE float* record_of(const DeltaArguments& given, int64_t task, int token) {
  return given.records + (task * given.longest + token) * (2 * padded(given.k.size) + 4);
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

}  // namespace

void run_delta(const DeltaArguments& arguments, void* stream) {
  const int64_t tasks = int64_t{arguments.job_count} * arguments.heads;
  launch(prepare, warps_for(tasks * arguments.longest, stream), arguments);
  launch(arguments.k.size <= 128 ? recur<8> : recur<16>,
         {tasks * ceil_div(arguments.v.size, kThreads / kTeam), stream}, arguments);
}

}  // namespace foveal::cuda
