// GEMM with weights of any format, for one matrix, for heads, and for experts.
#include "backends/cuda/model/work.cuh"
#include "backends/cuda/slices.cuh"

namespace foveal::cuda {
namespace {

/// 64 rows by 64 outputs, two slices of inputs at a time: a piece for each thread. The rows arrive
/// while the weights are decoded. A row's sums go in the same order whatever the others are.
template <class Element>
struct Tiles {
  static constexpr int kStride = 2 * kTile + kPadding<Element>;

  Element x[kTiledRows][kStride];
  Element weights[2][kTile * kSliceStride<Element>];
};

template <class Element>
FOVEAL_KERNEL void tiled_gemm(FOVEAL_ARGUMENTS GemmArguments given) {
  const Work work(given, kTiledRows);
  if (work.rows() == 0) return;
  auto& tiles = as<Tiles<Element>>(shared_memory());
  const int first_strip = work.first_strip(kTile / 4);
  const int own_strip = thread_index() / 8;
  const int own_piece = thread_index() % 8;
  const int first_row = thread_index() / 32 * 16;

  float sums[kTile / 8][4] = {};
  for (int first = 0; first < 32 * work.matrix.units; first += 2 * kTile) {
    const int column = thread_index() % 16 * 8;
    for (int row = thread_index() / 16; row < (work.rows() + 15) / 16 * 16; row += kThreads / 16) {
      copy_eight(given.x, work.input(row), first + column, &tiles.x[row][column]);
    }
    commit_copies();
    Piece weights = {};
    if (4 * (first_strip + own_strip) < work.matrix.outputs &&
        first / 16 + own_piece < 2 * work.matrix.units) {
      read_piece(work.matrix, first_strip + own_strip, first / 16 + own_piece, weights);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      store_eight(
          &weights[index / 2][index % 2 * 8],
          tiles.weights[own_piece / 4] +
              slice_place<Element>(4 * own_strip + index / 2, own_piece % 4 * 16 + index % 2 * 8));
    }
    wait_for_copies<0>();
    sync_block();
#pragma unroll 1
    for (int slice = 0; slice < 2 && first_row < work.rows(); ++slice) {
      add_scores(&tiles.x[first_row][slice * kTile], Tiles<Element>::kStride, tiles.weights[slice],
                 sums);
    }
    sync_block();
  }
#pragma unroll
  for (int index = 0; index < kTile / 2; ++index) {
    work.finish(first_row + index / 2 % 2 * 8 + lane() / 4,
                4 * first_strip + index / 4 * 8 + lane() % 4 * 2 + index % 2,
                sums[index / 4][index % 4]);
  }
}

FOVEAL_KERNEL void epilogue(FOVEAL_ARGUMENTS GemmArguments given) {
  const int64_t row = global_thread() / given.matrix.outputs;
  const auto output = static_cast<int>(global_thread() % given.matrix.outputs);
  if (row >= given.rows) return;
  float* out = &as<float>(row_of(given.out, 0, 0, row)) + output;
  const float sum = read(given.x, row_of(given.x, 0, 0, row), output);
  *out = after_epilogue(given, sum * given.matrix.factor + given.matrix.biases[output], out);
}

/// A thread for each piece of each token.
FOVEAL_KERNEL void embed(FOVEAL_ARGUMENTS EmbedArguments given) {
  const int64_t row = global_thread() / (2 * given.matrix.units);
  const auto piece = static_cast<int>(global_thread() % (2 * given.matrix.units));
  if (row >= given.count) return;
  const auto token = static_cast<int>(given.tokens[row]);
  Piece weights;
  read_piece(given.matrix, token / 4, piece, weights);
  float* out = &as<float>(row_of(given.out, 0, 0, row)) + 16 * piece;
#pragma unroll
  for (int index = 0; index < 64; ++index) {
    if (index / 16 == token % 4 && 16 * piece + index % 16 < given.out.size) {
      out[index % 16] = weights[index / 16][index % 16] * (given.scale * given.matrix.factor);
    }
  }
}

template <class Element>
void run_tiled(const GemmArguments& given, void* stream) {
  const int64_t blocks = given.job_count * ceil_div(given.matrix.outputs, kTile);
  launch(tiled_gemm<Element>, {blocks, stream, sizeof(Tiles<Element>)}, given);
}

}  // namespace

void run_tiled_gemm(const GemmArguments& arguments, void* stream) {
  if (run_quantized_gemm(arguments, stream)) return;
  if (arguments.x.dtype == DType::kFloat16) return run_tiled<__half>(arguments, stream);
  if (arguments.x.dtype == DType::kBfloat16) return run_tiled<__nv_bfloat16>(arguments, stream);
  run_tiled<float>(arguments, stream);
}

void run_epilogue(const GemmArguments& arguments, void* stream) {
  launch(epilogue, threads_for(int64_t{arguments.rows} * arguments.matrix.outputs, stream),
         arguments);
}

void run_embed(const EmbedArguments& arguments, void* stream) {
  launch(embed, threads_for(int64_t{2} * arguments.count * arguments.matrix.units, stream),
         arguments);
}

}  // namespace foveal::cuda
