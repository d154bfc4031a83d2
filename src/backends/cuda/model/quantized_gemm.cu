// GEMM on tensor cores for the commonest block formats: 64 rows by 128 outputs, four units of
// inputs at a time, while the next four arrive.
//
// Weights are the left operand, and are decoded straight into its fragments. Both operands may take
// the inputs in any one order, so a lane has a whole unit of one strip, and reads its scales once.
// A row's sums go in the same order whatever the others are.
#include "backends/cuda/model/work.cuh"

namespace foveal::cuda {
namespace {

template <class Weights>
class QuantizedGemm {
 public:
  static_assert(Weights::kZero == (Weights::kOffsets != 0 ? 0 : 1 << (Weights::kBits - 1)));
  static constexpr int kOutputs = kThreads;
  struct Shared {
    union {
      uint4 x[2][kTiledRows][16];  // eight inputs each, by place_of()
      float sums[kTiledRows][kOutputs];
    };
    uint4 codes[Weights::kBits][kThreads];
  };

  FOVEAL_DEVICE explicit QuantizedGemm(const Work& work) : work_(work) {
#pragma unroll
    for (int turn = 0; turn < 4; ++turn) inputs_[turn] = work.input(thread_index() / 8 + 16 * turn);
  }

  FOVEAL_DEVICE void run() {
    fetch(0);
#pragma unroll 1
    for (int first = 0; first < matrix_.units; first += 4) multiply(first);
    sync_block();
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      const auto& [low, high] = sums_[index / 2];
      const int side = index % 2;
      *reinterpret_cast<float4*>(
          &shared_.sums[index / 2 * 8 + lane() % 4 * 2 + side][thread_index() / 4 * 4]) = {
          low[side], low[2 + side], high[side], high[2 + side]};
    }
    sync_block();
    for (int row = 0; row < work_.rows(); ++row) {
      work_.finish(row, 4 * work_.first_strip(kOutputs / 4) + thread_index(),
                   shared_.sums[row][thread_index()]);
    }
  }

 private:
  /// The eight lanes that read together have two rows and four units, and so all the banks.
  FOVEAL_DEVICE static int place_of(int row, int unit, int eight) {
    return 4 * (eight ^ row % 2) + unit;
  }
  /// Past the last, it repeats that, and x is zero.
  FOVEAL_DEVICE int own_unit(int first) const {
    return smaller(first + lane() % 4, matrix_.units - 1);
  }

  FOVEAL_DEVICE void fetch(int first) const {
    const auto* codes = reinterpret_cast<const uint4*>(codes_of(matrix_, strip_, own_unit(first)));
#pragma unroll
    for (int vector = 0; vector < Weights::kBits; ++vector) {
      copy_async(&shared_.codes[vector][thread_index()], codes + vector, true);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int row = thread_index() / 8 + index / 2 * 16;
      const int unit = thread_index() % 8 / 4 + index % 2 * 2;
      const int eight = thread_index() % 4;
      copy_async(&shared_.x[first / 4 % 2][row][place_of(thread_index() / 8, unit, eight)],
                 inputs_[index / 2] + 64 * (first + unit) + 16 * eight,
                 first + unit < matrix_.units);
    }
    commit_copies();
  }

  /// A code goes into the mantissa of 1,024. Levels count from the middle one, so that a scale and
  /// an offset, once rounded, do not cancel.
  static constexpr int kMiddle = 1 << (Weights::kBits - 1);
  FOVEAL_DEVICE static uint32_t decode_pair(uint32_t codes, int pair, uint32_t scale,
                                            uint32_t offset) {
    const uint32_t levels = Weights::kBits == 8 ? codes ^ 0x80808080 : codes;
    return scale_halves(pick_bytes(levels, 0x64, pair == 0 ? 0x4140 : 0x4342),
                        0x10001 * (0x6400 + kMiddle), scale, offset);
  }

  FOVEAL_DEVICE void multiply(int first) {
    uint32_t scales[Weights::kUnitGroups][4];
    uint32_t offsets[Weights::kUnitGroups][4];
#pragma unroll
    for (int index = 0; index < 4 * Weights::kUnitGroups; ++index) {
      const Affine affine(matrix_, strip_, 2 * own_unit(first) + index / 4, index % 4);
      scales[index / 4][index % 4] = pack<__half>(affine.scale, affine.scale);
      const float offset = Weights::kOffsets != 0 ? affine.offset + kMiddle * affine.scale : 0;
      offsets[index / 4][index % 4] = pack<__half>(offset, offset);
    }
    wait_for_copies<0>();
    uint4 words[Weights::kBits];
#pragma unroll
    for (int vector = 0; vector < Weights::kBits; ++vector)
      words[vector] = shared_.codes[vector][thread_index()];
    sync_block();  // x is whole, and no warp still reads the stage before
    if (first + 4 < matrix_.units) fetch(first + 4);

#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      uint32_t codes[4][4] = {};
      read_codes(matrix_, &words[0].x, eight / 2, codes);
      const int group = eight / 2 % Weights::kUnitGroups;
      uint32_t left[2][2][4];  // [step][pair of outputs]
#pragma unroll
      for (int index = 0; index < 16; ++index) {
        const int output = index / 4 % 2 * 2 + index % 2;
        left[index / 8][index / 4 % 2][index % 4] =
            decode_pair(codes[eight % 2 * 2 + index / 8][output], index % 4 / 2,
                        scales[group][output], offsets[group][output]);
      }
#pragma unroll
      for (int block = 0; block < kTiledRows / 8; ++block) {
        if ((block == 2 || block == 4) && 8 * block >= work_.rows()) break;
        const uint4 right =
            shared_
                .x[first / 4 % 2][8 * block + lane() / 4][place_of(lane() / 4, lane() % 4, eight)];
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          multiply_add<__half>(sums_[block][pair], left[0][pair], right.x, right.y);
          multiply_add<__half>(sums_[block][pair], left[1][pair], right.z, right.w);
        }
      }
    }
  }

  const Work& work_;
  const Matrix matrix_ = Weights::fold(work_.matrix);
  Shared& shared_ = as<Shared>(shared_memory());
  const int strip_ =
      smaller(work_.first_strip(kOutputs / 4) + thread_index() / 4, (matrix_.outputs - 1) / 4);
  const std::byte* inputs_[4];
  float sums_[kTiledRows / 8][2][4] = {};
};

template <class Weights, int kSharedBytes>
FOVEAL_KERNEL_FOR(2)
void quantized_gemm(FOVEAL_ARGUMENTS GemmArguments given) {
  const Work work(given, kTiledRows);
  if (work.rows() > 0) QuantizedGemm<Weights>(work).run();
}

}  // namespace

bool run_quantized_gemm(const GemmArguments& arguments, void* stream) {
  return arguments.x.dtype == DType::kFloat16 &&
         visit_common_format(arguments, [&]<class Weights>(Weights) {
           using Kind = QuantizedGemm<Weights>;
           constexpr int kSharedBytes = sizeof(typename Kind::Shared);
           const int64_t blocks =
               arguments.job_count * ceil_div(arguments.matrix.outputs, Kind::kOutputs);
           launch(quantized_gemm<Weights, kSharedBytes>, {blocks, stream, kSharedBytes}, arguments);
         });
}

}  // namespace foveal::cuda
