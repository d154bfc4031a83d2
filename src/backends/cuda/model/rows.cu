// Norms, rotations, gates, convolutions and copies.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/kernels.hpp"

namespace foveal::cuda {
namespace {

/// A block for each row.
FOVEAL_KERNEL void move_rows(FOVEAL_ARGUMENTS MoveArguments given) {
  const int64_t token = block_index() / given.heads;
  const int64_t head = block_index() % given.heads;
  const int size = given.from.size;
  std::byte* from = row_of(given.from, 0, head, given.gather ? given.gather[token] : token);
  std::byte* to = row_of(given.to, 0, head, given.scatter ? given.scatter[token] : token);

  float factor = 1;
  if (given.gain) {
    float squares = 0;
    for (int feature = thread_index(); feature < size; feature += kThreads) {
      const float value = read(given.from, from, feature);
      squares += value * value;
    }
    factor = 1 / sqrtf(block_sum(squares) / static_cast<float>(size) + given.epsilon);
  }
  const auto normalized = [&](int feature) {
    const float value = read(given.from, from, feature);
    return given.gain ? value * factor * given.gain[feature] : value;
  };
  for (int feature = thread_index(); feature < given.to.size; feature += kThreads) {
    float value = feature < size ? normalized(feature) : 0;
    if (feature < given.rotary_size) {
      const Pairing paired(feature, given.rotary_size, given.interleaved);
      const float* cosine = given.rotations + token * given.rotary_size + paired.pair;
      const float sine = cosine[given.rotary_size / 2];
      value = value * *cosine + paired.sign * normalized(paired.partner) * sine;
    }
    value *= given.factor;
    if (given.activation != NormGateAdd::kUngated) {
      const float logit = read(given.gate, row_of(given.gate, 0, head, token), feature);
      value *= given.activation == NormGateAdd::kLinear ? logit
               : given.activation == NormGateAdd::kGelu
                   ? gelu(logit)
                   : sigmoid(logit) * (given.activation == NormGateAdd::kSilu ? logit : 1);
    }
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

FOVEAL_KERNEL void copy_words(FOVEAL_ARGUMENTS CopyArguments given) {
  if (global_thread() < given.words) given.to[global_thread()] = given.from[global_thread()];
}

}  // namespace

void run_move(const MoveArguments& arguments, void* stream) {
  launch(move_rows, {int64_t{arguments.tokens} * arguments.heads, stream, 4 * kWarps}, arguments);
}

void run_convolve(const ConvolveArguments& arguments, void* stream) {
  launch(convolve, threads_for(int64_t{arguments.tokens} * arguments.x.size, stream), arguments);
}

void run_copy(const CopyArguments& arguments, void* stream) {
  launch(copy_words, threads_for(arguments.words, stream), arguments);
}

}  // namespace foveal::cuda
