// GEMM of floats in 16-bit integers. Weights and activations are cut into spans of inputs, and each
// span is scaled to a length just under 2^15.5. By Cauchy-Schwarz no dot of two can then overflow
// 32 bits, and each value keeps about 12 bits, which is more than float16 has.
//
// A strip holds, for each span, a vector of scales and then a vector for each step of two inputs.
#include <algorithm>
#include <cmath>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/gemm/plain_rows.hpp"
#include "backends/cpu/simd/bytes.hpp"
#include "backends/cpu/simd/pairs.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kSpan = 192;
constexpr int64_t kSpanBytes = (1 + kSpan / 2) * kSize<Words>;  // of a strip
constexpr float kLength = 46300;                                // leaves room for the rounding

/// A span of one row of activations. The rows of a span lie together.
struct alignas(kCacheLine) RoundedSpan {
  /// The scale is NaN if any value is not finite.
  void round(const float* x, int64_t size) {
    Float sizes{};
    for (int64_t index = 0; index < size; index += kLanes) sizes = max(sizes, abs(load(x + index)));
    const float largest = max_lanes(sizes);
    const Float fullest = stretch(splat(largest), INT16_MAX);
    Float squares{};
    for (int64_t index = 0; index < size; index += kLanes) {
      const Float level = load(x + index) * fullest;
      squares = fma(level, level, squares);
    }
    const float excess = std::max(sqrtf(sum_lanes(squares)) / kLength, 1.0F);
    const Float factor = fullest / excess;
    for (int64_t index = 0; index < size; index += kLanes) {
      const auto narrow = __builtin_convertvector(to_nearest_int(load(x + index) * factor), Halves);
      std::memcpy(levels + index, &narrow, sizeof(narrow));
    }
    scale = largest / INT16_MAX * excess;
  }

  int16_t levels[kSpan];
  float scale;
};

RoundedSpan* activations_of(PackedActivations packed, int64_t first_input, int64_t row) {
  return reinterpret_cast<RoundedSpan*>(packed.data) + first_input / kSpan * packed.rows + row;
}

Words* span_of(const Panel& panel, int64_t strip, int64_t first_input) {
  return reinterpret_cast<Words*>(panel.strip(strip) + first_input / kSpan * kSpanBytes);
}

int64_t strip_bytes(Format /*format*/, int64_t inputs) {
  return (ceil_div(inputs, kSpan) + inputs / 2) * kSize<Words>;
}

void pack(const StoredMatrix& matrix, const Panel& panel) {
  alignas(Float) float values[kSpan];
  RoundedSpan rounded;
  for (int64_t column = 0; column < kPanelColumns; ++column) {
    for (int64_t first = 0; first < panel.inputs; first += kSpan) {
      const int64_t size = std::min(kSpan, panel.inputs - first);
      for (int64_t index = 0; index < size; index += kLanes) {
        store(values + index,
              read_weights(matrix, std::min(column, matrix.rows - 1), first + index));
      }
      rounded.round(values, size);
      auto* lane =
          reinterpret_cast<uint32_t*>(span_of(panel, column / kLanes, first)) + column % kLanes;
      lane[0] = bit_cast<uint32_t>(rounded.scale);
      for (int64_t step = 0; step < size / 2; ++step) {
        lane[(1 + step) * kLanes] = load_whole<uint32_t>(rounded.levels + 2 * step);
      }
    }
  }
}

int64_t input_row_bytes(int64_t inputs) { return ceil_div(inputs, kSpan) * kSize<RoundedSpan>; }

void prepare(const float* x, int64_t inputs, PackedActivations packed, int64_t row) {
  for (int64_t first = 0; first < inputs; first += kSpan) {
    activations_of(packed, first, row)->round(x + first, std::min(kSpan, inputs - first));
  }
}

/// The strips of `span` are `stride` vectors apart. Each two steps prefetch at `wanted` in every
/// strip, which then grows by `rate`.
template <int kRows>
[[gnu::noinline]] void multiply_tile(const Words* span, int64_t stride, int64_t steps,
                                     const RoundedSpan* rows, float* out, bool add,
                                     uintptr_t wanted, int64_t rate) {
  Words dots[kRows][kTileStrips];
  for_each_sum<kRows, kTileStrips>([&](auto row, auto strip)
                                       FOVEAL_INLINED { dots[row()][strip()] = Words{}; });
  int64_t step = 0;
  do {
    unroll<kTileStrips>([&](auto strip) FOVEAL_INLINED {
      __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip() * stride * kSize<Words>));
    });
    wanted += rate;
    unroll<2>([&](auto) FOVEAL_INLINED {
      const auto right = generate<kTileStrips>(
          [&](int strip) { return in_register(span[strip * stride + 1 + step]); });
      Words left;
      for_each_sum<kRows, kTileStrips>([&](auto row, auto strip) FOVEAL_INLINED {
        if constexpr (strip() == 0) left = in_register(splat_word(&rows[row()].levels[2 * step]));
        dots[row()][strip()] = dot_pairs(dots[row()][strip()], left, right[strip()]);
      });
      ++step;
    });
  } while (step < steps);
  for_each_sum<kRows, kTileStrips>([&](auto row, auto strip) FOVEAL_INLINED {
    float* place = out + row() * kPanelColumns + strip() * kLanes;
    const Float scale = load(span + strip() * stride) * rows[row()].scale;
    store(place, fma(to_float(dots[row()][strip()]), scale, add ? load(place) : Float{}));
  });
}

int64_t least_columns(int64_t /*rows*/) {
  return std::max<int64_t>(kLeastColumns, kTileStrips * kLanes);
}

/// A span of the strips stays in the first-level cache while the rows go past it. Each of their
/// tiles fetches a share of the next span.
void multiply_panel(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  const int64_t rate = ceil_div(2 * kSize<Words>, tiles);
  for (int64_t strip = 0; strip < panel.columns / kLanes; strip += kTileStrips) {
    for (int64_t first = 0; first < panel.inputs; first += kSpan) {
      const int64_t steps = std::min(kSpan, panel.inputs - first) / 2;
      const Words* span = span_of(panel, strip, first);
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
        const int64_t count = std::min<int64_t>(kTileRows, rows.size() - row);
        with_constant<kTileRows>(count, [&](auto constant) {
          multiply_tile<constant()>(
              span, panel.stride / kSize<Words>, steps,
              activations_of(packed, first, rows.begin + row),
              sums + row * kPanelColumns + strip * kLanes, first > 0,
              reinterpret_cast<uintptr_t>(span + 1 + steps) + tile * rate * steps / 2, rate);
        });
        row += count;
      }
    }
  }
}

constexpr Int16Kernels kKernels{{kLanes, kTileRows, strip_bytes, pack, /*unpack=*/nullptr,
                                 input_row_bytes, prepare, least_columns, multiply_panel},
                                kPairsBeatFloats};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(Int16Kernels)
