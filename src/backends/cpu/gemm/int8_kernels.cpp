// GEMM with the int8 format. Weights and activations are cut into spans of inputs, and each span
// gets the same Hadamard rotation on both sides, which leaves the products as they were. It spreads
// outliers, so that one scale serves the whole span, and the inner loop is integer dots alone.
//
// A strip holds, for each span, a vector of scales and then a vector for each step of four inputs.
#include <algorithm>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/gemm/plain_rows.hpp"
#include "backends/cpu/simd/bytes.hpp"
#include "backends/cpu/simd/hadamard.hpp"
#include "backends/cpu/simd/mmla.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kSpan = 256;  // with 512, SmolLM2-1.7B is less accurate than in Q8_0
constexpr int64_t kSpanBytes = (1 + kSpan / 4) * kSize<Words>;  // of a strip
#ifdef FOVEAL_BYTE_PAIRS
constexpr int kRows = kTileRows * 2 / 3;  // the weights' magnitudes take registers too
#else
constexpr int kRows = kTileRows;
#endif

/// A span of one row of activations. The rows of a span lie together.
struct alignas(kCacheLine) RotatedRow {
  int8_t levels[kSpan];
  float scale;
  int32_t start;  // cancels the weights' bias
};

RotatedRow* activations_of(PackedActivations packed, int64_t first_input, int64_t row) {
  return reinterpret_cast<RotatedRow*>(packed.data) + first_input / kSpan * packed.rows + row;
}

Words* span_of(const Panel& panel, int64_t strip, int64_t first_input) {
  return reinterpret_cast<Words*>(panel.strip(strip) + first_input / kSpan * kSpanBytes);
}

/// Calls visit(first input, inputs) for each span.
template <class Visitor>
FOVEAL_INLINE void for_each_span(int64_t inputs, const Visitor& visit) {
  for (int64_t first = 0; first < inputs; first += kSpan)
    visit(first, std::min(kSpan, inputs - first));
}

int64_t strip_bytes(Format /*format*/, int64_t inputs) {
  return (ceil_div(inputs, kSpan) + inputs / 4) * kSize<Words>;
}

void pack(const StoredMatrix& matrix, const Panel& panel) {
  alignas(Float) float values[kSpan];
  uint32_t steps[kSpan / 4];
  for (int64_t column = 0; column < kPanelColumns; ++column) {
    for_each_span(panel.inputs, [&](int64_t first, int64_t size) {
      for (int64_t index = 0; index < size; index += kLanes) {
        store(values + index,
              read_weights(matrix, std::min(column, matrix.rows - 1), first + index));
      }
      hadamard(values, size, values);
      auto* words = reinterpret_cast<uint32_t*>(span_of(panel, column / kLanes, first));
      const Rounding rounding = round_to_bytes(values, size, [&](int64_t index, Int levels) {
        store_bytes(steps + index / 4, levels + kByteBias);
      });
      words[column % kLanes] = bit_cast<uint32_t>(rounding.scale);
      for (int64_t step = 0; step < size / 4; ++step) {
        words[kLanes + word_in_strip(step, column % kLanes)] = steps[step];
      }
    });
  }
}

void unpack(const Panel& panel, int64_t column, float scale, float* out) {
  uint32_t steps[kSpan / 4];
  for_each_span(panel.inputs, [&](int64_t first, int64_t size) {
    const auto* words = reinterpret_cast<const uint32_t*>(span_of(panel, column / kLanes, first));
    for (int64_t step = 0; step < size / 4; ++step) {
      steps[step] = words[kLanes + word_in_strip(step, column % kLanes)];
    }
    const float factor = bit_cast<float>(words[column % kLanes]) * scale;
    for (int64_t index = 0; index < size; index += kLanes) {
      const Int levels = signed_byte(load_bytes(steps + index / 4) - kByteBias, 0);
      store(out + first + index, to_float(levels) * factor);
    }
    hadamard(out + first, size, out + first);
  });
}

int64_t input_row_bytes(int64_t inputs) { return ceil_div(inputs, kSpan) * kSize<RotatedRow>; }

void prepare(const float* x, int64_t inputs, PackedActivations packed, int64_t row) {
  alignas(Float) float values[kSpan];
  for_each_span(inputs, [&](int64_t first, int64_t size) {
    RotatedRow& out = *activations_of(packed, first, row);
    hadamard(x + first, size, values);
    const Rounding rounding = round_to_bytes(
        values, size, [&](int64_t index, Int levels) { store_bytes(out.levels + index, levels); });
    out.scale = rounding.scale;
    out.start = std::isnan(rounding.sum) ? 0 : -kByteBias * static_cast<int32_t>(rounding.sum);
  });
}

/// Adds what the integer dot of a span stands for. Every kernel does so here, for the same bits.
FOVEAL_INLINE void add_scaled(Int dot, const RotatedRow& row, const Words* span, float* out) {
  const Float unbiased = to_float(kByteBias == 0 ? dot : dot + row.start);
  store(out, fma(unbiased, load(span) * row.scale, load(out)));
}

/// Each step prefetches `distance` past the start of every strip's span, which then grows by
/// `rate`.
struct Lookahead {
  int64_t distance;
  int64_t rate;
};

/// The strips of `span` are `stride` vectors apart.
template <int kRowCount, int kStrips>
[[gnu::noinline]] void multiply_tile(const Words* span, int64_t stride, int64_t steps,
                                     const RotatedRow* rows, float* out, Lookahead ahead) {
  constexpr int kStepsAtOnce = kMmla ? 2 : 1;
#ifdef FOVEAL_MMLA
  MmlaAccumulator<Int, kRowCount, kStrips> dots;
#else
  ByteAccumulator<kRowCount, kStrips> dots([](int) { return Int{}; });
#endif
  auto wanted = reinterpret_cast<uintptr_t>(span) + ahead.distance;
  int64_t step = 0;
  do {
    unroll<kStrips>([&](auto strip) FOVEAL_INLINED {
      __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip() * stride * kSize<Words>));
    });
    wanted += kStepsAtOnce * ahead.rate;
    const Words* right = span + 1 + step;
#ifdef FOVEAL_MMLA
    dots.add([&](int row) { return &rows[row].levels[4 * step]; },
             [&](int strip, int half) { return right[strip * stride + half]; });
#else
    dots.add([&](int row) { return splat_word(&rows[row].levels[4 * step]); },
             generate<kStrips>([&](int strip) { return right[strip * stride]; }));
#endif
    step += kStepsAtOnce;
  } while (step < steps);
  dots.for_each([&](auto row, auto strip, Int dot) FOVEAL_INLINED {
    add_scaled(dot, rows[row()], span + strip() * stride,
               out + row() * kPanelColumns + strip() * kLanes);
  });
}

/// A span of the strips stays in the first-level cache while the rows go past it.
template <int kStrips, int kMostRows>
void multiply_in_vectors(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  constexpr int64_t kNear = 4096 / kStrips;
  const int64_t tiles = ceil_div(rows.size(), kMostRows);
  for (int64_t strip = 0; strip < panel.columns / kLanes; strip += kStrips) {
    for_each_span(panel.inputs, [&](int64_t first, int64_t size) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        // Several tiles fetch a share each of the next span.
        const Lookahead ahead{tiles == 1 ? kNear : kSpanBytes + size * kLanes * tile / tiles,
                              ceil_div(kSize<Words>, tiles)};
        const Range part = rows.part(tile, tiles);
        with_constant<kMostRows>(part.size(), [&](auto count) {
          multiply_tile<count(), kStrips>(
              span_of(panel, strip, first), panel.stride / kSize<Words>, size / 4,
              activations_of(packed, first, part.begin),
              sums + (part.begin - rows.begin) * kPanelColumns + strip * kLanes, ahead);
        });
      }
    });
  }
}

#ifdef FOVEAL_MATRIX_UNIT
constexpr int64_t kFewestMatrixRows = 12;  // with fewer, vectors keep up with memory

void multiply_in_matrix_unit(const Panel& panel, PackedActivations packed, Range rows,
                             float* sums) {
  constexpr int kStrips = kPanelColumns / kLanes;
  const int64_t stride = panel.stride / kSize<Words>;
  const int64_t groups = ceil_div(rows.size(), kGroupRows);
  auto wanted = reinterpret_cast<uintptr_t>(panel.data) + kSpanBytes;
  int64_t credit = 0;
  const auto fetch = [&](int loads) FOVEAL_INLINED {
    for (credit += loads / kStrips; credit > 0; credit -= groups, wanted += kCacheLine) {
      unroll<kStrips>([&](auto strip) FOVEAL_INLINED {
        __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip() * panel.stride), 0, 2);
      });
    }
  };
  MatrixUnit unit;
  alignas(Int) int32_t dots[kGroupRows][kPanelColumns];
  // Rows are outermost, since a last group of another size reshapes the registers.
  for (int64_t group = 0; group < groups; ++group) {
    const Range part = row_group(rows, group, groups);
    for_each_span(panel.inputs, [&](int64_t first, int64_t size) {
      const Words* span = span_of(panel, 0, first);
      const RotatedRow* left = activations_of(packed, first, part.begin);
      unit.multiply<amx::Product::kSignedByUnsigned>(
          Matrix<const int8_t>{left->levels, kSize<RotatedRow>}, part.size(),
          {reinterpret_cast<const Operand*>(span + 1), stride}, kStrips, {0, size / 4},
          Matrix<int32_t>{dots[0], kPanelColumns}, false, fetch);
      for (int64_t row = 0; row < part.size(); ++row) {
        float* out = sums + (part.begin - rows.begin + row) * kPanelColumns;
        unroll<kStrips>([&](auto strip) FOVEAL_INLINED {
          add_scaled(load_whole<Int>(dots[row] + strip() * kLanes), left[row],
                     span + strip() * stride, out + strip() * kLanes);
        });
      }
    });
  }
}
#endif

int64_t least_columns(int64_t rows) {
#ifdef FOVEAL_MATRIX_UNIT
  if (rows >= kFewestMatrixRows) return kPanelColumns;
#endif
  return rows == 1 ? kLeastColumns : 2 * kLeastColumns;
}

void multiply_panel(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  std::fill_n(sums, rows.size() * kPanelColumns, 0.0F);
#ifdef FOVEAL_MATRIX_UNIT
  if (rows.size() >= kFewestMatrixRows) return multiply_in_matrix_unit(panel, packed, rows, sums);
#endif
  if constexpr (kTileStrips * kLanes == kPanelColumns) {
    if (panel.columns == kLanes) return multiply_in_vectors<1, 1>(panel, packed, rows, sums);
    // One tile reads memory more evenly than two.
    if (panel.columns < kPanelColumns || Range{kRows, 2 * kRows}.contains(rows.size() - 1)) {
      return multiply_in_vectors<2, 2 * kRows>(panel, packed, rows, sums);
    }
  }
  multiply_in_vectors<kTileStrips, kRows>(panel, packed, rows, sums);
}

constexpr Int8Kernels kKernels{{kLanes, kMatrixUnit ? kGroupRows : kRows, strip_bytes, pack, unpack,
                                input_row_bytes, prepare, least_columns, multiply_panel}};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(Int8Kernels)
