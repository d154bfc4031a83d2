// Norms, rotations, gates, convolutions, pooling, residual streams and copies.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/kernels.hpp"
#include "core/stream_balance.hpp"

namespace foveal::cuda {
namespace {

FOVEAL_DEVICE float activated(NormGateAdd::Activation activation, float logit) {
  if (activation == NormGateAdd::kLinear) return logit;
  if (activation == NormGateAdd::kGelu) return gelu(logit);
  if (activation == NormGateAdd::kRootSigmoid && logit != 0) {
    logit = copysignf(sqrtf(fmaxf(fabsf(logit), 1e-6F)), logit);
  }
  return sigmoid(logit) * (activation == NormGateAdd::kSilu ? logit : 1);
}

__host__ __device__ int64_t rows_of(const MoveArguments& move) {
  return int64_t{move.tokens} * move.heads;
}

/// A warp's features share a scale, which any NaN among them spoils.
FOVEAL_DEVICE void quantize(const View& view, std::byte* row, int feature, float value) {
  const float scale = warp_max(fmaxf(fabsf(value), 1e-30F)) / 127;
  const bool spoilt = any_in_warp(!(fabsf(value) <= FLT_MAX));
  if (feature < view.size)
    as<int8_t>(row + feature) = static_cast<int8_t>(spoilt ? 0 : rintf(value / scale));
  if (lane() == 0) *scale_of(view, row, feature) = spoilt ? NAN : scale;
}

/// A block for each row.
FOVEAL_KERNEL void move_rows(FOVEAL_ARGUMENTS MovesArguments all) {
  int number = 0;
  int64_t row = block_index();
  for (; row >= rows_of(all.moves[number]); ++number) row -= rows_of(all.moves[number]);
  const MoveArguments& given = all.moves[number];
  const int64_t token = row / given.heads;
  const int64_t head = row % given.heads;
  const int size = given.from.size;
  std::byte* from = row_of(given.from, 0, head, given.gather ? given.gather[token] : token);
  std::byte* to = row_of(given.to, 0, head, given.scatter ? given.scatter[token] : token);

  float mean = 0;
  if (given.bias) {
    for (int feature = thread_index(); feature < size; feature += kThreads) {
      mean += read(given.from, from, feature);
    }
    mean = block_sum(mean) / static_cast<float>(size);
    sync_block();
  }
  float factor = 1;
  if (given.gain) {
    float squares = 0;
    for (int feature = thread_index(); feature < size; feature += kThreads) {
      const float value = read(given.from, from, feature) - mean;
      squares += value * value;
    }
    factor = 1 / sqrtf(block_sum(squares) / static_cast<float>(size) + given.epsilon);
  }
  const auto normalized = [&](int feature) {
    float value = read(given.from, from, feature) - mean;
    if (given.gain) value = value * factor * given.gain[feature];
    return given.bias ? value + given.bias[feature] : value;
  };
  for (int feature = thread_index(); feature - lane() < given.to.size; feature += kThreads) {
    float value = feature < size ? normalized(feature) : 0;
    if (feature < given.rotary_size) {
      const Pairing paired(feature, given.rotary_size, given.interleaved);
      const float* cosine = given.rotations + token * given.rotary_size + paired.pair;
      const float sine = cosine[given.rotary_size / 2];
      value = value * *cosine + paired.sign * normalized(paired.partner) * sine;
    }
    if (given.to.dtype == DType::kInt8) {
      quantize(given.to, to, feature, value);
      continue;
    }
    if (feature >= given.to.size) break;
    value *= given.factor;
    if (given.activation != NormGateAdd::kUngated) {
      value *= activated(given.activation,
                         read(given.gate, row_of(given.gate, 0, head, token), feature));
    }
    value = value < given.least ? given.least : value > given.most ? given.most : value;
    if (given.kept != 0) value += given.kept * read(given.to, to, feature);
    if (given.to.dtype == DType::kFloat16 && fabsf(value) > 65504) value = copysignf(65504, value);
    write(given.to.dtype, to + feature * given.to.strides[3], value);
  }
}

FOVEAL_KERNEL void convolve(FOVEAL_ARGUMENTS ConvolveArguments given) {
  const int64_t token = global_thread() / given.x.size;
  const int64_t channel = global_thread() % given.x.size;
  if (token >= given.tokens) return;
  const auto at = [&](const View& rows, int64_t row) -> float& {
    return (&as<float>(row_of(rows, 0, 0, row)))[channel];
  };
  const int32_t* links = given.links + token * (given.taps + 2);
  const int32_t recent = links[given.taps];
  const int32_t tail = links[given.taps + 1];
  float sum = at(given.weights, given.taps);
  for (int tap = 0; tap < given.taps; ++tap) {
    const int source = links[tap] % 4;
    const View& rows = source == Convolution::kRecent  ? given.recent
                       : source == Convolution::kTails ? given.tails
                                                       : given.x;
    const float value = source == Convolution::kZeros ? 0 : at(rows, links[tap] / 4);
    sum += value * at(given.weights, tap);
    if (tail >= 0 && tap > 0) at(given.tails, tail + tap - 1) = value;
  }
  if (recent >= 0) at(given.recent, recent) = at(given.x, token);
  at(given.out, token) = given.silu ? sum * sigmoid(sum) : sum;
}

FOVEAL_KERNEL void pool(FOVEAL_ARGUMENTS PoolArguments given) {
  const int64_t entry = global_thread() / given.rows.size;
  const int64_t feature = global_thread() % given.rows.size;
  if (entry >= given.entries) return;
  const auto at = [&](int64_t row) { return (&as<float>(row_of(given.rows, 0, 0, row)))[feature]; };
  float top = -FLT_MAX;
  float sum = 0;
  float total = 0;
  for (int tap = 0; tap < given.taps; ++tap) {
    const int32_t link = given.links[entry * (given.taps + 2) + tap];
    if (link == 0) continue;
    const float gate = given.gate_rows == 0 ? 0 : at(link / 4 + given.gate_rows);
    const float highest = fmaxf(top, gate);
    const float kept = exponential(top - highest);
    const float weight = exponential(gate - highest);
    top = highest;
    sum = sum * kept + weight * at(link / 4);
    total = total * kept + weight;
  }
  (&as<float>(row_of(given.out, 0, 0, entry)))[feature] = sum / total;
}

FOVEAL_KERNEL void balance(FOVEAL_ARGUMENTS BalanceArguments given) {
  const int64_t token = global_thread();
  if (token >= given.tokens) return;
  TokenBalance{&as<float>(row_of(given.logits, 0, 0, token)),
               given.affine,
               &as<float>(row_of(given.out, 0, 0, token)),
               given.out.size - 1,
               given.logits.size,
               given.epsilon}
      .run(given.iterations);
}

FOVEAL_KERNEL void mix_streams(FOVEAL_ARGUMENTS StreamArguments given) {
  const int64_t token = global_thread() / given.out.size;
  const int64_t feature = global_thread() % given.out.size;
  if (token >= given.tokens) return;
  const auto row = [&](const View& view, int index) {
    return &as<float>(row_of(view, 0, index, token));
  };
  const int streams = given.weights.size - 1;
  float values[StreamBalance::kMostStreams];
#pragma unroll
  for (int from = 0; from < StreamBalance::kMostStreams; ++from) {
    values[from] = from < streams ? row(given.streams, from)[feature] : 0;
  }
  for (int to = 0; to < given.rows; ++to) {
    const float* weights = row(given.weights, to);
    float sum = given.added.data ? weights[streams] * row(given.added, 0)[feature] : 0;
#pragma unroll
    for (int from = 0; from < StreamBalance::kMostStreams; ++from) {
      if (from < streams) sum += weights[from] * values[from];
    }
    row(given.out, to)[feature] = sum;
  }
}

FOVEAL_KERNEL void copy_words(FOVEAL_ARGUMENTS CopyArguments given) {
  if (global_thread() < given.words) given.to[global_thread()] = given.from[global_thread()];
}

}  // namespace

void run_moves(const MovesArguments& arguments, void* stream) {
  int64_t rows = 0;
  for (const MoveArguments& move : arguments.moves) rows += rows_of(move);
  launch(move_rows, {rows, stream, 4 * kWarps}, arguments);
}

void run_convolve(const ConvolveArguments& arguments, void* stream) {
  launch(convolve, threads_for(int64_t{arguments.tokens} * arguments.x.size, stream), arguments);
}

void run_pool(const PoolArguments& arguments, void* stream) {
  launch(pool, threads_for(arguments.entries * arguments.rows.size, stream), arguments);
}

void run_balance(const BalanceArguments& arguments, void* stream) {
  launch(balance, threads_for(arguments.tokens, stream), arguments);
}

void run_streams(const StreamArguments& arguments, void* stream) {
  launch(mix_streams, threads_for(arguments.tokens * arguments.out.size, stream), arguments);
}

void run_copy(const CopyArguments& arguments, void* stream) {
  launch(copy_words, threads_for(arguments.words, stream), arguments);
}

}  // namespace foveal::cuda
