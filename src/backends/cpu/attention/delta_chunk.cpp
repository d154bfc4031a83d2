// One head of a chunk of the gated delta rule. With S the state before the chunk, c_i the decay
// from there through token i, and w_ij that from after token j through token i:
//
//   u_i = beta_i (v_i - c_i k_i S - sum over j < i of w_ij (k_i . k_j) u_j)
//   o_i = c_i q_i S + sum over j <= i of w_ij (q_i . k_j) u_j
//   S'  = c_n S + sum over j of w_nj k_j^T u_j
//
// So most of the work is three GEMMs. A token's sums go in one order, however many other
// tokens the job has.
#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/simd/dot.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

#ifndef FOVEAL_BFLOAT16_DOT

struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
};

template <int kMostRows, int kMostStrips>
void tiled_product(Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns,
                   Matrix out, Matrix addend, float factor) {
  for (int64_t column = 0; column < columns; column += kMostStrips * kLanes) {
    with_constant<kMostStrips>(ceil_div(columns - column, kLanes), [&](auto strips) {
      const auto in_place = [&](int64_t step) FOVEAL_INLINED {
        return generate<strips()>(
            [&](int strip) { return load(right[step] + column + strip * kLanes); });
      };
      // Rows are a power of two apart, so that a column would crowd a few sets of the cache.
      constexpr bool kPacks = kMostRows > 2;
      std::array<std::array<Float, strips()>, kPacks ? kMaxDeltaSize : 1> packed;
      for (int64_t step = 0; kPacks && step < depth; ++step) packed[step] = in_place(step);
      for (int64_t row = 0; row < rows; row += kMostRows) {
        with_constant<kMostRows>(rows - row, [&](auto count) {
          const auto sums = multiply<count(), strips()>(
              left[row], left.stride, depth, [&](int64_t step) FOVEAL_INLINED {
                if constexpr (!kPacks) return in_place(step);
                return generate<strips()>([&](int strip) { return packed[step][strip]; });
              });
          for_each_sum<count(), strips()>([&](auto own, auto strip) FOVEAL_INLINED {
            const int64_t place = column + strip() * kLanes;
            const Float sum = sums[own()][strip()];
            store(out[row + own()] + place,
                  addend.data ? fma(load(addend[row + own()] + place), splat(factor), sum) : sum);
          });
        });
      }
    });
  }
}

/// out = left right + factor * addend, for whole vectors of columns. `addend` may be absent.
void product(Matrix left, Matrix right, int64_t rows, int64_t depth, int64_t columns, Matrix out,
             Matrix addend = {}, float factor = 0) {
  // One token's two rows need a wide tile to hide the latency of their sums.
  const auto run = rows <= 2 ? tiled_product<2, 4> : tiled_product<kTileRows, kTileStrips>;
  run(left, right, rows, depth, columns, out, addend, factor);
}

/// Rows lie too far apart, and products go down columns, so the hardware would not guess these.
FOVEAL_INLINE void prefetch(Row row, int64_t size) {
  for (int64_t byte = 0; row.contiguous() && byte < size * row.stride; byte += kCacheLine) {
    __builtin_prefetch(row.data + byte, 0, 2);
  }
}

/// Subnormal numbers are slow, and these are negligible.
template <class Number>
Number decayed(Number weight, float decay) {
  const Number product = weight * decay;
  return product < 1e-25F ? Number{} : product;
}

class Chunk {
 public:
  Chunk(const DeltaProblem& problem, const DeltaJob& job, int64_t head, float* scratch)
      : problem_(problem), job_(job), head_(head), end_(job.first_place + job.tokens) {
    const auto take = [&](int64_t rows, int64_t columns) {
      return Matrix{std::exchange(scratch, scratch + rows * columns), columns};
    };
    rows_ = take(2 * kDeltaChunk, round_up(size_, 16) + 16);
    recalled_ = take(2 * kDeltaChunk, padded_);
    dots_ = take(2 * kDeltaChunk, kDeltaChunk);
    spare_state_ = take(size_, padded_);
    if (job.log >= 0) scratch = floats_of(problem.logs, job.log, head);
    keys_ = take(round_up(size_, 16), kDeltaChunk);
    updates_ = take(kDeltaChunk, padded_);
    decays_ = take(1, kDeltaChunk).data;
  }

  void run() {
    constexpr int64_t kTokensAhead = 4;
    for (int64_t token = -kTokensAhead; token < job_.tokens; ++token) {
      if (token + kTokensAhead < job_.tokens) prefetch_token(token + kTokensAhead);
      if (token >= 0) load_token(token);
    }
    log_keys();
    if (job_.round == 0) prefetch_state(job_.from_state, {0, size_});
    const Matrix before = load_state();
    if (before.data) {
      product(rows_, before, 2 * int64_t{job_.tokens}, size_, padded_, recalled_);
    } else {
      std::fill(recalled_[0], recalled_[2 * int64_t{job_.tokens}], 0);
    }
    for (int64_t token = 0; token < job_.tokens; token += 16) {  // each sees only those before it
      const int64_t count = std::min<int64_t>(16, job_.tokens - token);
      product({rows_[2 * token], rows_.stride}, keys_, 2 * count, size_,
              job_.first_place + token + count, {dots_[2 * token], dots_.stride});
    }
    for (int64_t place = 0; place < end_; ++place) {
      carried_ = decayed(carried_, decays_[place]);
      for (int64_t key = 0; key < place; key += kLanes) {
        store(&weights_[key], decayed(load(&weights_[key]), decays_[place]));
      }
      weights_[place] = 1;
      if (place < job_.first_place) continue;
      prefetch_state(job_.to_state, Range{0, size_}.part(place - job_.first_place, job_.tokens));
      solve(place, place - job_.first_place);
    }
    if (job_.to_state >= 0) store_state(before);
  }

 private:
  static Row row_at(const Tensor& tensor, int64_t entry, int64_t head, int64_t row) {
    const int64_t size = size_of(tensor.dtype);
    const auto& strides = tensor.strides;
    return {static_cast<std::byte*>(tensor.data) +
                (entry * strides[0] + head * strides[1] + row * strides[2]) * size,
            tensor.dtype, strides[3] * size};
  }
  Row row_of(const Tensor& tensor, int64_t head, int64_t token) const {
    return row_at(tensor, job_.batch, head, job_.first_token + token);
  }

  void prefetch_token(int64_t token) const {
    prefetch(row_of(problem_.k, problem_.key_head(head_), token), size_);
    prefetch(row_of(problem_.q, problem_.key_head(head_), token), size_);
    prefetch(row_of(problem_.v, head_, token), problem_.value_size());
    prefetch(row_of(problem_.out, head_, token), problem_.value_size());
    __builtin_prefetch(row_of(problem_.log_decay, head_, token).data);
    __builtin_prefetch(row_of(problem_.beta, head_, token).data);
  }

  void prefetch_state(int64_t state, Range rows) const {
    for (int64_t row = rows.begin; state >= 0 && row < rows.end; ++row) {
      prefetch(row_at(problem_.states, state, head_, row), problem_.value_size());
    }
  }

  void load_vector(const Tensor& tensor, int64_t token, float scale, float* out) const {
    read_row(row_of(tensor, problem_.key_head(head_), token), size_, out);
    Float squares{};
    for (int64_t index = 0; problem_.normalizes && index < size_; index += kLanes) {
      squares = fma(load(out + index), load(out + index), squares);
    }
    if (problem_.normalizes) scale /= std::sqrt(sum_lanes(squares) + kDeltaEpsilon);
    for (int64_t index = 0; index < size_; index += kLanes) {
      store(out + index, load(out + index) * scale);
    }
  }

  void load_token(int64_t token) {
    const int64_t place = job_.first_place + token;
    load_vector(problem_.k, token, 1, rows_[2 * token]);
    load_vector(problem_.q, token, problem_.scale, rows_[2 * token + 1]);
    float log_decay = read_one(row_of(problem_.log_decay, head_, token));
    float beta = read_one(row_of(problem_.beta, head_, token));
    if (problem_.gates.data) {
      const float* gate = floats_of(problem_.gates, 0, head_);
      const float x = log_decay + gate[1];
      const float step = std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
      log_decay = gate[0] * step;
      beta = problem_.only_adds ? step : 1 / (1 + std::exp(-beta));
    }
    decays_[place] = std::exp(log_decay);
    betas_[token] = beta;
  }

  void log_keys() const {
    const int64_t squared = round_down(job_.tokens, kLanes);
    for (int64_t index = 0; index < size_; index += kLanes) {
      for (int64_t token = 0; token < squared; token += kLanes) {
        auto square =
            generate<kLanes>([&](int lane) { return load(rows_[2 * (token + lane)] + index); });
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane)
          store(keys_[index + lane] + job_.first_place + token, square[lane]);
      }
    }
    for (int64_t token = squared; token < job_.tokens; ++token) {
      for (int64_t index = 0; index < size_; ++index)
        keys_[index][job_.first_place + token] = rows_[2 * token][index];
    }
  }

  /// Where it lies, if its rows are whole vectors.
  Matrix state_at(int64_t index) const {
    const Tensor& states = problem_.states;
    if (states.strides[3] != 1 || problem_.value_size() != padded_) return spare_state_;
    return {floats_of(states, index, head_), states.strides[2]};
  }

  Matrix load_state() const {
    if (job_.from_state < 0) return {};
    const Matrix state = state_at(job_.from_state);
    for (int64_t row = 0; state.data == spare_state_.data && row < size_; ++row) {
      std::fill_n(state[row], padded_, 0);
      read_row(row_at(problem_.states, job_.from_state, head_, row), problem_.value_size(),
               state[row]);
    }
    return state;
  }

  void solve(int64_t place, int64_t token) {
    const Matrix both{dots_[2 * token], dots_.stride};  // of its key, and of its query
    for (int64_t key = 0; key <= place; key += kLanes) {
      for (float* row : {both[0], both[1]})
        store(row + key, load(row + key) * load(&weights_[key]));
    }
    const Matrix sums{recalled_[2 * token], padded_};
    if (place > 0) product(both, updates_, 2, place, padded_, sums, sums, carried_);
    const float factor = place > 0 ? 1 : carried_;
    float* update = updates_[place];
    std::fill_n(update + padded_ - 16, 16, 0);
    read_row(row_of(problem_.v, head_, token), problem_.value_size(), update);
    for (int64_t index = 0; index < padded_; index += kLanes) {
      const Float known = problem_.only_adds ? Float{} : load(sums[0] + index) * factor;
      const Float own = (load(update + index) - known) * betas_[token];
      store(update + index, own);
      store(sums[1] + index, fma(own, splat(both[1][place]), load(sums[1] + index) * factor));
    }
    write_row(sums[1], 1, problem_.value_size(), row_of(problem_.out, head_, token));
  }

  void store_state(Matrix before) const {
    for (int64_t place = 0; place < end_; ++place) {
      for (int64_t index = 0; index < padded_; index += kLanes) {
        store(recalled_[place] + index, load(updates_[place] + index) * weights_[place]);
      }
    }
    const Matrix after = state_at(job_.to_state);
    product(keys_, recalled_, size_, end_, padded_, after, before, carried_);
    for (int64_t row = 0; after.data == spare_state_.data && row < size_; ++row) {
      write_row(after[row], 1, problem_.value_size(),
                row_at(problem_.states, job_.to_state, head_, row));
    }
  }

  const DeltaProblem& problem_;
  const DeltaJob& job_;
  const int64_t head_, end_;
  const int64_t size_ = problem_.key_size();
  const int64_t padded_ = round_up(problem_.value_size(), 16);

  // Of the job's tokens, a row for each key and then one for its query.
  Matrix rows_, recalled_, dots_;
  std::array<float, kDeltaChunk> betas_;
  Matrix spare_state_;
  // The log, of all the chunk's tokens. Keys are columns.
  Matrix keys_, updates_;
  float* decays_;

  float carried_ = 1;                         // c
  std::array<float, kDeltaChunk> weights_{};  // w
};

constexpr DeltaKernels kKernels{[](const DeltaProblem& problem, const DeltaJob& job, int64_t head,
                                   float* scratch) { Chunk(problem, job, head, scratch).run(); }};

#else

constexpr DeltaKernels kKernels{};  // the state is float32, so this target is never asked

#endif

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(DeltaKernels)
