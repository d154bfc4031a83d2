// Norms, rotations and copies.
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
    if (given.rotations) {
      const Pairing paired(feature, size, given.interleaved);
      const float* cosine = given.rotations + token * size + paired.pair;
      value = value * *cosine + paired.sign * normalized(paired.partner) * cosine[size / 2];
    }
    if (given.adds) value += read(given.to, to, feature);
    if (given.saturates && fabsf(value) > 65504) value = copysignf(65504, value);
    write(given.to.dtype, to + feature * given.to.strides[3], value);
  }
}

FOVEAL_KERNEL void copy_words(FOVEAL_ARGUMENTS CopyArguments given) {
  if (global_thread() < given.words) given.to[global_thread()] = given.from[global_thread()];
}

}  // namespace

void run_move(const MoveArguments& arguments, void* stream) {
  launch(move_rows, {int64_t{arguments.tokens} * arguments.heads, stream, 4 * kWarps}, arguments);
}

void run_copy(const CopyArguments& arguments, void* stream) {
  launch(copy_words, threads_for(arguments.words, stream), arguments);
}

}  // namespace foveal::cuda
