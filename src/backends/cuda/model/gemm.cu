// GEMM and GEMV with weights of any format, for one matrix, for heads, and for experts.
#include "backends/cuda/grids.cuh"
#include "backends/cuda/model/weights.cuh"
#include "backends/cuda/slices.cuh"

namespace foveal::cuda {
namespace {

using gpu::Epilogue;

FOVEAL_DEVICE float after_epilogue(const GemmArguments& given, float sum, const float* out) {
  switch (given.epilogue) {
    case Epilogue::kStore: return sum;
    case Epilogue::kAdd: return *out + sum;
    case Epilogue::kMultiply: return *out * sum;
    case Epilogue::kMultiplyClamped:
      return *out * ((fabsf(sum) > given.limit ? copysignf(given.limit, sum) : sum) + given.shift);
    case Epilogue::kGelu: return gelu(sum);
    case Epilogue::kExactGelu: return sum * erfcf(-0.707106781F * sum) / 2;
    default:
      if (given.epilogue == Epilogue::kClampedSilu && sum > given.limit) sum = given.limit;
      return sum * sigmoid(given.slope * sum);
  }
}

/// A block's share. Neighbouring blocks have the same weights, which the cache then holds for both.
class Work {
 public:
  FOVEAL_DEVICE Work(const GemmArguments& given, int job_rows)
      : given_(given),
        job_(job_of(given, job_rows)),
        matrix(given.members ? given.members[job_.member] : given.matrix) {}

  FOVEAL_DEVICE int rows() const { return job_.rows; }
  FOVEAL_DEVICE int first_strip(int strips) const {
    return static_cast<int>(block_index() / given_.job_count) * strips;
  }

  /// Rows past the job's last repeat it.
  FOVEAL_DEVICE std::byte* input(int place) const {
    const int row = job_.first_row + (place < job_.rows ? place : job_.rows - 1);
    return given_.order ? row_of(given_.x, 0, 0, given_.order[row] / given_.choices_per_input)
                        : row_of(given_.x, 0, job_.member, row);
  }

  FOVEAL_DEVICE void finish(int place, int output, float sum) const {
    if (place >= job_.rows || output >= matrix.outputs) return;
    const int row = job_.first_row + place;
    float* out = &as<float>(given_.order ? row_of(given_.out, 0, 0, given_.order[row])
                                         : row_of(given_.out, 0, job_.member, row)) +
                 output;
    *out = after_epilogue(given_, sum * matrix.factor + matrix.biases[output], out);
  }

 private:
  FOVEAL_DEVICE static Job job_of(const GemmArguments& given, int job_rows) {
    const auto number = static_cast<int>(block_index() % given.job_count);
    if (given.jobs) return given.jobs[number];
    const int each = (given.rows + job_rows - 1) / job_rows;
    const int left = given.rows - number % each * job_rows;
    return {number / each, given.rows - left, left < job_rows ? left : job_rows};
  }

  const GemmArguments& given_;
  Job job_;

 public:
  const Matrix matrix;
};

/// A warp for each strip, whose lanes take turns at its pieces.
FOVEAL_KERNEL void gemv(FOVEAL_ARGUMENTS GemmArguments given) {
  const Work work(given, kDirectRows);
  const int strip = work.first_strip(kWarps) + thread_index() / 32;
  if (work.rows() == 0 || 4 * strip >= work.matrix.outputs) return;
  const float4* inputs[kDirectRows];
#pragma unroll
  for (int row = 0; row < kDirectRows; ++row) inputs[row] = &as<float4>(work.input(row));

  float sums[kDirectRows][4] = {};
  for (int piece = lane(); piece < 2 * work.matrix.units; piece += 32) {
    Piece weights;
    read_piece(work.matrix, strip, piece, weights);
#pragma unroll
    for (int row = 0; row < kDirectRows; ++row) {
      if (row >= work.rows()) break;
#pragma unroll
      for (int index = 0; index < 16; ++index) {
        const float4 x = inputs[row][4 * piece + index / 4];
        const float* four = &weights[index % 4][index / 4 * 4];
        sums[row][index % 4] += x.x * four[0] + x.y * four[1] + x.z * four[2] + x.w * four[3];
      }
    }
  }
  float own = 0;
#pragma unroll
  for (int index = 0; index < 4 * kDirectRows; ++index) {
    if (index / 4 >= work.rows()) break;
    const float sum = warp_sum(sums[index / 4][index % 4]);
    if (index == lane()) own = sum;
  }
  work.finish(lane() / 4, 4 * strip + lane() % 4, own);
}

/// 64 rows by 64 outputs, two slices of inputs at a time: a piece for each thread. The rows arrive
/// while the weights are decoded. A row's sums go in the same order whatever the others are.
template <class Element>
struct Tiles {
  static constexpr int kStride = 2 * kTile + kPadding<Element>;

  Element x[kTiledRows][kStride];
  Element weights[2][kTile][kSliceStride<Element>];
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
      store_eight(&weights[index / 2][index % 2 * 8],
                  &tiles.weights[own_piece / 4][4 * own_strip + index / 2]
                                [own_piece % 4 * 16 + index % 2 * 8]);
    }
    wait_for_copies<0>();
    sync_block();
#pragma unroll 1
    for (int slice = 0; slice < 2 && first_row < work.rows(); ++slice) {
      add_scores(&tiles.x[first_row][slice * kTile], Tiles<Element>::kStride,
                 tiles.weights[slice][0], sums);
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

void run_gemv(const GemmArguments& arguments, void* stream) {
  launch(gemv, {arguments.job_count * ceil_div(arguments.matrix.outputs, 4 * kWarps), stream},
         arguments);
}

void run_tiled_gemm(const GemmArguments& arguments, void* stream) {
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
