// GEMV: a warp for each strip. The block brings x into shared memory, a stretch at a time, with the
// gain of its norm. The norm's factor is applied to the sums.
#include "backends/cuda/model/work.cuh"

namespace foveal::cuda {
namespace {

using Unit = float[32];

struct AnyFormat {
  FOVEAL_DEVICE static Matrix fold(const Matrix& matrix) { return matrix; }
};

/// So many units of a row of x, in float32. Lanes take turns at its pieces.
template <class Weights, int kUnits>
struct Floats {
  FOVEAL_DEVICE void put(int unit, const Unit& x) {
#pragma unroll
    for (int quad = 0; quad < 8; ++quad) {
      quads[quad % 4][2 * unit + quad / 4] = {x[4 * quad], x[4 * quad + 1], x[4 * quad + 2],
                                              x[4 * quad + 3]};
    }
  }

  template <int kRows>
  FOVEAL_DEVICE static void multiply(const Floats (&x)[kRows], int rows, const Matrix& matrix,
                                     int strip, int first_unit, int units,
                                     float (&sums)[kRows][4]) {
#pragma unroll 1
    for (int piece = lane(); piece < 2 * units; piece += 32) {
      Piece weights;
      read_piece(matrix, strip, 2 * first_unit + piece, weights);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row > 0 && row >= rows) break;
#pragma unroll
        for (int index = 0; index < 16; ++index) {
          const float4 own = x[row].quads[index / 4][piece];
          const float* four = &weights[index % 4][index / 4 * 4];
          float& sum = sums[row][index % 4];
          sum = fmaf(own.w, four[3],
                     fmaf(own.z, four[2], fmaf(own.y, four[1], fmaf(own.x, four[0], sum))));
        }
      }
    }
  }

  float4 quads[4][2 * kUnits];
};

/// Likewise as integers of 23 bits, with a scale for each unit. Each of their three signed bytes
/// goes through a dot product with four codes at once, which are never converted. Lanes take whole
/// units.
template <class Weights, int kUnits>
struct Digits {
  FOVEAL_DEVICE void put(int unit, const Unit& x) {
    float most = 1e-30F;
    float sums[2] = {};
#pragma unroll
    for (int index = 0; index < 32; ++index) {
      most = fmaxf(most, fabsf(x[index]));
      sums[index / 16] += x[index];
    }
    const float scale = most * (1.0F / 0x3f0000);
    const float inverse = 1 / scale;
    totals[unit] = {scale + 0 * (sums[0] + sums[1]), sums[0], sums[1],
                    sums[0] + sums[1]};  // keeps NaN
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[3][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        // In its low bytes, the sum has the digits plus 0x40, 0x80 and 0x80.
        const auto biased = [&](int input) {
          return bits_of(fmaf(x[16 * half + 4 * step + input], inverse, 0x1p23F + 0x408080));
        };
        const uint32_t first = pick_bytes(biased(0), biased(1), 0x5140);
        const uint32_t second = pick_bytes(biased(2), biased(3), 0x5140);
        const uint32_t high = pick_bytes(pick_bytes(biased(0), biased(1), 0x62),
                                         pick_bytes(biased(2), biased(3), 0x62), 0x5410);
        words[0][step] = (high + 0x40404040) ^ 0x80808080;
        words[1][step] = pick_bytes(first, second, 0x7632) ^ 0x80808080;
        words[2][step] = pick_bytes(first, second, 0x5410) ^ 0x80808080;
      }
#pragma unroll
      for (int digit = 0; digit < 3; ++digit) {
        digits[digit][half][unit] = {words[digit][0], words[digit][1], words[digit][2],
                                     words[digit][3]};
      }
    }
  }

  template <int kRows>
  FOVEAL_DEVICE static void multiply(const Digits (&x)[kRows], int rows, const Matrix& matrix,
                                     int strip, int first_unit, int units,
                                     float (&sums)[kRows][4]) {
#pragma unroll 1
    for (int unit = lane(); unit < units; unit += 32) {
      uint32_t codes[2][4][4] = {};
      read_codes(matrix, codes_of(matrix, strip, first_unit + unit), 0, codes[0]);
      read_codes(matrix, codes_of(matrix, strip, first_unit + unit), 1, codes[1]);
#pragma unroll
      for (int group = 0; group < Weights::kUnitGroups; ++group) {
        const uint32_t piece = 2 * (first_unit + unit) + group;
        const Affine affines[4] = {{matrix, strip, piece, 0},
                                   {matrix, strip, piece, 1},
                                   {matrix, strip, piece, 2},
                                   {matrix, strip, piece, 3}};
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          if (row > 0 && row >= rows) break;
          x[row].add_group(unit, group, codes, affines, sums[row]);
        }
      }
    }
  }

  FOVEAL_DEVICE void add_group(int unit, int group, const uint32_t (&codes)[2][4][4],
                               const Affine (&affines)[4], float (&sums)[4]) const {
    constexpr int kSteps = 8 / Weights::kUnitGroups;
    const float4 own = totals[unit];
    const float total = kSteps == 8 ? own.w : group == 0 ? own.y : own.z;
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const auto add_digit = [&](int digit, int sum) {
#pragma unroll
        for (int step = group * kSteps; step < (group + 1) * kSteps; ++step) {
          const uint4 words = digits[digit][step / 4][unit];
          const uint32_t word = step % 4 == 0   ? words.x
                                : step % 4 == 1 ? words.y
                                : step % 4 == 2 ? words.z
                                                : words.w;
          sum = dot_bytes(codes[step / 4][step % 4][output], word, sum);
        }
        return sum;
      };
      const auto high = static_cast<float>(add_digit(1, 256 * add_digit(0, 0)));
      float levels = own.x * fmaf(high, 256, static_cast<float>(add_digit(2, 0)));
      if constexpr (Weights::kZero % 128 != 0) levels -= Weights::kZero * total;
      sums[output] += affines[output].scale * levels;
      if constexpr (Weights::kOffsets != 0) sums[output] += affines[output].offset * total;
    }
  }

  uint4 digits[3][2][kUnits];  // the highest first, for each piece
  float4 totals[kUnits];       // the scale, and the sums of each piece and of both
};

template <template <class, int> class Staged, class Weights, int kRows>
class Gemv {
  static constexpr int kUnits = kRows == 1 ? 128 : 64;
  static constexpr int kRowThreads = kThreads / kRows;

 public:
  static constexpr int kBlocks = kRows == 1 ? 4 : std::is_same_v<Weights, AnyFormat> ? 2 : 3;
  struct Shared {
    Staged<Weights, kUnits> x[kRows];
    float squares[kWarps];
  };

  FOVEAL_DEVICE static void run(const GemvArguments& given) {
    const int warp = thread_index() / 32;
    int number = static_cast<int>(block_index() / given.parts[0].job_count);
    int part = given.gated ? warp % 2 : 0;
    for (; !given.gated && number >= blocks_of(given, part); ++part)
      number -= blocks_of(given, part);
    const int strip = given.gated ? 2 * number + warp / 2 : kWarps * number + warp;
    const Work work(given.parts[part], kDirectRows);
    if (work.rows() == 0) return;
    const Matrix matrix = Weights::fold(work.matrix);
    auto& shared = as<Shared>(shared_memory());

    float sums[kRows][4] = {};
    float squares = 0;
    for (int first = 0; first < matrix.units; first += kUnits) {
      const int units = smaller(matrix.units - first, kUnits);
      if (first > 0) sync_block();
      const int row = thread_index() / kRowThreads;
#pragma unroll 1
      for (int unit = thread_index() % kRowThreads; unit < units && row < work.rows();
           unit += kRowThreads) {
        Unit x;
        squares += load(&as<float>(work.input(row)), given.gain, first + unit, x);
        shared.x[row].put(unit, x);
      }
      sync_block();
      if (4 * strip < matrix.outputs)
        shared.x[0].multiply(shared.x, work.rows(), matrix, strip, first, units, sums);
    }

    float own = 0;
#pragma unroll
    for (int index = 0; index < 4 * kRows; ++index) {
      if (index / 4 >= work.rows()) break;
      const float sum = warp_sum(sums[index / 4][index % 4]);
      if (index == lane()) own = sum;
    }
    if (given.gain)
      own /= sqrtf(of_own_row(squares) / static_cast<float>(32 * matrix.units) + given.epsilon);
    for (int turn = 0; turn <= given.gated; ++turn) {
      if (turn > 0) sync_block();
      if (!given.gated || turn == part) work.finish(lane() / 4, 4 * strip + lane() % 4, own);
    }
  }

  /// For each job. A gate's two projections of an output are in the same block.
  __host__ __device__ static int blocks_of(const GemvArguments& given, int part) {
    const int outputs = 4 * (given.gated ? kWarps / 2 : kWarps);
    return (given.parts[part].matrix.outputs + outputs - 1) / outputs;
  }

 private:
  /// Gives the sum of the squares, before the gain.
  FOVEAL_DEVICE static float load(const float* row, const float* gain, int unit, Unit& x) {
    float squares = 0;
#pragma unroll
    for (int quad = 0; quad < 8; ++quad) {
      const float4 own = reinterpret_cast<const float4*>(row)[8 * unit + quad];
      const float4 gains =
          gain ? reinterpret_cast<const float4*>(gain)[8 * unit + quad] : float4{1, 1, 1, 1};
      squares += dot(own, own);
      x[4 * quad] = own.x * gains.x;
      x[4 * quad + 1] = own.y * gains.y;
      x[4 * quad + 2] = own.z * gains.z;
      x[4 * quad + 3] = own.w * gains.w;
    }
    return squares;
  }

  /// The sum over the threads that staged the row which this lane finishes.
  FOVEAL_DEVICE static float of_own_row(float squares) {
    float* each = as<Shared>(shared_memory()).squares;
    squares = warp_sum(squares);
    if (lane() == 0) each[thread_index() / 32] = squares;
    sync_block();
    return kRows == 1 ? (each[0] + each[1]) + (each[2] + each[3]) : each[lane() / 4 % kWarps];
  }
};

template <class Kind, int kSharedBytes>
FOVEAL_KERNEL_FOR(Kind::kBlocks)
void gemv(FOVEAL_ARGUMENTS GemvArguments given) {
  Kind::run(given);
}

template <template <class, int> class Staged, class Weights, int kRows = 1>
void run(const GemvArguments& given, void* stream) {
  if constexpr (kRows == 1) {
    if (given.most_rows > 1) return run<Staged, Weights, kDirectRows>(given, stream);
  }
  using Kind = Gemv<Staged, Weights, kRows>;
  constexpr int kSharedBytes = sizeof(typename Kind::Shared);
  int64_t blocks = 0;
  for (int part = given.gated; part < given.part_count; ++part)
    blocks += Kind::blocks_of(given, part);
  launch(gemv<Kind, kSharedBytes>, {blocks * given.parts[0].job_count, stream, kSharedBytes},
         given);
}

}  // namespace

void run_gemv(const GemvArguments& arguments, void* stream) {
  const GemmArguments& first = arguments.parts[0];
  if (visit_common_format(first,
                          [&]<class Weights>(Weights) { run<Digits, Weights>(arguments, stream); }))
    return;
  if (!first.mixed && first.matrix.format == Format::kBfloat16)
    return run<Floats, Known<Format::kBfloat16>>(arguments, stream);
  if (!first.mixed && first.matrix.format == Format::kFloat16)
    return run<Floats, Known<Format::kFloat16>>(arguments, stream);
  run<Floats, AnyFormat, kDirectRows>(arguments, stream);
}

}  // namespace foveal::cuda
