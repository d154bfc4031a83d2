// GEMM with plain weights. A strip is one operand for each step along the inputs, in the
// checkpoint's type. A float8 strip ends with a vector of scales for each block of inputs.
#include <algorithm>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/gemm/plain_rows.hpp"
#include "backends/cpu/simd/mmla.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kPanelStrips = kPanelColumns / kLanes;

template <class T>
constexpr bool kScaled = sizeof(T) == 1;
template <class T>
constexpr int64_t kStepBytes = kOperandElements * kSize<T>;

template <class Visitor>
void with_weight_storage(Format format, const Visitor& visit) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    visit(Bfloat16{});
  } else {
    with_storage(dtype_of(format), visit);
  }
}

int64_t weight_bytes(Format format, int64_t inputs) {
  return round_up(inputs, kOperandElements) * kLanes * size_of(dtype_of(format));
}

int64_t strip_bytes(Format format, int64_t inputs) {
  const int64_t scales = is_float8(dtype_of(format)) ? ceil_div(inputs, kFloat8Block) : 0;
  return weight_bytes(format, inputs) + scales * kSize<Float>;
}

float* scales_of(const Panel& panel, int64_t strip, int64_t input) {
  return reinterpret_cast<float*>(panel.strip(strip) + weight_bytes(panel.format, panel.inputs)) +
         input / kFloat8Block * kLanes;
}

template <class T>
Operand load_inputs(const StoredMatrix& matrix, int64_t row, int64_t first) {
  if (row >= matrix.rows) return Operand{};
  const std::byte* source = matrix.row(row) + first * matrix.column_bytes;
  const int64_t count = std::min<int64_t>(matrix.columns - first, kOperandElements);
  if (matrix.column_bytes == kSize<T>) return load_operand<T>(source, count);
  T gathered[kOperandElements] = {};
  for (int64_t index = 0; index < count; ++index) {
    gathered[index] = load_whole<T>(source + index * matrix.column_bytes);
  }
  return load_operand<T>(gathered);
}

template <class T>
void pack_strip(const StoredMatrix& matrix, const Panel& panel, int64_t strip) {
  const int64_t first = strip * kLanes;
  for (int64_t input = 0; input < panel.inputs; input += kOperandElements) {
    std::array<Operand, kLanes> square;
    for (int lane = 0; lane < kLanes; ++lane) {
      square[lane] = load_inputs<T>(matrix, first + lane, input);
    }
    transpose(square);
    for (int step = 0; kMmla && step < kLanes; step += 2) zip_steps(square[step], square[step + 1]);
    for (int64_t step = 0; step < kLanes; ++step) {
      using Encoding = std::conditional_t<std::is_same_v<T, Element>, float, T>;
      store<Encoding>(panel.strip(strip) + (input / kPack + step) * kStepBytes<T>, square[step]);
    }
  }
  for (int64_t input = 0; kScaled<T> && input < panel.inputs; input += kFloat8Block) {
    for (int lane = 0; lane < kLanes; ++lane) {
      scales_of(panel, strip, input)[lane] =
          first + lane < matrix.rows ? float8_scale(matrix, first + lane, input) : 0;
    }
  }
}

void pack(const StoredMatrix& matrix, const Panel& panel) {
  with_weight_storage(panel.format, [&]<class T>(T) {
    for (int64_t strip = 0; strip < kPanelStrips; ++strip) pack_strip<T>(matrix, panel, strip);
  });
}

void unpack(const Panel& panel, int64_t column, float scale, float* out) {
  with_weight_storage(panel.format, [&]<class T>(T) {
    const int64_t strip = column / kLanes;
    const T* first = reinterpret_cast<const T*>(panel.strip(strip));
    for (int64_t input = 0; input < panel.inputs; input += kLanes) {
      const auto gathered = generate<kLanes>([&](int lane) {
        return first[word_in_strip((input + lane) / kPack, column % kLanes) * kPack + lane % kPack];
      });
      const float own = kScaled<T> ? scales_of(panel, strip, input)[column % kLanes] : 1;
      store(out + input, load<T>(gathered.data()) * own * scale, panel.inputs - input);
    }
  });
}

/// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
int64_t input_row_bytes(int64_t inputs) {
  return (ceil_div(inputs * kSize<Element>, kCacheLine) | 1) * kCacheLine;
}

void prepare(const float* x, int64_t inputs, PackedActivations packed, int64_t row) {
  to_elements<float>(x, inputs,
                     reinterpret_cast<Element*>(packed.data + row * input_row_bytes(inputs)));
}

int64_t least_columns(int64_t rows) {
  return !kMatrixUnit && (rows == 1 || kTileStrips * kLanes <= kLeastColumns) ? kLeastColumns
                                                                              : kPanelColumns;
}

#ifdef FOVEAL_MATRIX_UNIT
void multiply_panel(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  const Matrix<const Element> elements{reinterpret_cast<const Element*>(packed.data),
                                       input_row_bytes(panel.inputs) / kSize<Element>};
  const Strips right{reinterpret_cast<const Operand*>(panel.data), panel.stride / kSize<Operand>};
  const int64_t groups = ceil_div(rows.size(), kGroupRows);
  // Few rows read the four strips side by side. More fetch the next panel, a share with each group.
  constexpr int64_t kNear = 2048;
  auto wanted = reinterpret_cast<uintptr_t>(panel.data) +
                (rows.size() <= amx::kRows ? kNear : panel.strip_bytes);
  int64_t credit = 0;
  const auto fetch = [&, stride = panel.stride](int loads) FOVEAL_INLINED {
    for (credit += loads / kPanelStrips; credit > 0; credit -= groups, wanted += kCacheLine) {
      unroll<kPanelStrips>([&](auto strip) FOVEAL_INLINED {
        __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip() * stride), 0, 2);
      });
    }
  };
  MatrixUnit unit;
  for (int64_t group = 0; group < groups; ++group) {
    const Range part = row_group(rows, group, groups);
    unit.multiply(elements.from(part.begin), part.size(), right, kPanelStrips,
                  {0, panel.strip_bytes / kSize<Operand>},
                  Matrix<float>{sums, kPanelColumns}.from(part.begin - rows.begin), false, fetch);
  }
}
#else
/// Each step prefetches `distance` past the start of every strip, which then grows by `rate`.
struct Lookahead {
  int64_t distance;
  int64_t rate;
};

#ifdef FOVEAL_MMLA
template <class T, int kRows, int kStrips>
[[gnu::noinline]] void multiply_tile(const Panel& panel, int64_t first_strip, const Element* packed,
                                     Lookahead ahead, float* out) {
  const int64_t row_stride = input_row_bytes(panel.inputs) / kSize<Element>;
  const int64_t stride = panel.stride;
  const std::byte* right = panel.strip(first_strip);
  auto wanted = reinterpret_cast<uintptr_t>(right) + ahead.distance;
  MmlaAccumulator<Float, kRows, kStrips> sums;
  for (const Element* end = packed + panel.inputs; packed < end; packed += 2 * kPack) {
    sums.add([&](int row) { return packed + row * row_stride; },
             [&](int strip, int half) {
               if (half == 0)
                 __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip * stride));
               return load_whole<Words>(right + strip * stride + half * kStepBytes<T>);
             });
    right += 2 * kStepBytes<T>;
    wanted += 2 * ahead.rate;
  }
  sums.for_each([&](auto row, auto strip, Float sum)
                    FOVEAL_INLINED { store(out + row() * kPanelColumns + strip() * kLanes, sum); });
}
#else
template <class T, int kRows, int kStrips>
[[gnu::noinline]] void multiply_tile(const Panel& panel, int64_t first_strip, const Element* packed,
                                     Lookahead ahead, float* out) {
  const int64_t row_stride = input_row_bytes(panel.inputs) / kSize<Element>;
  const int64_t stride = panel.stride;
  const int64_t piece = kScaled<T> ? kFloat8Block : panel.inputs;
  const std::byte* right = panel.strip(first_strip);
  auto wanted = reinterpret_cast<uintptr_t>(right) + ahead.distance;
  for (int64_t input = 0; input < panel.inputs; input += piece) {
    const int64_t steps = ceil_div(std::min(piece, panel.inputs - input), kPack);
    auto sums = multiply<kRows, kStrips>(packed + input, row_stride, steps, [&](int64_t) {
      const auto operands = generate<kStrips>([&](int strip) {
        __builtin_prefetch(reinterpret_cast<const void*>(wanted + strip * stride));
        return load_operand<T>(right + strip * stride);
      });
      right += kStepBytes<T>;
      wanted += ahead.rate;
      return operands;
    });
    if constexpr (kScaled<T>) {
      for_each_sum<kRows, kStrips>([&](auto row, auto strip) FOVEAL_INLINED {
        sums[row()][strip()] *= load(scales_of(panel, first_strip + strip(), input));
      });
    }
    store_sums(sums, out, kPanelColumns, input > 0);
  }
}
#endif

void multiply_panel(const Panel& panel, PackedActivations packed, Range rows, float* sums) {
  constexpr int64_t kNear = 1024;  // also crosses the pages at which hardware stops
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  with_weight_storage(panel.format, [&]<class T>(T) {
    if (kLanes == kLeastColumns && panel.columns == kLanes) {
      const std::byte* row = packed.data + rows.begin * input_row_bytes(panel.inputs);
      return multiply_tile<T, 1, 1>(panel, 0, reinterpret_cast<const Element*>(row),
                                    {kTileStrips * kNear, kStepBytes<T>}, sums);
    }
    for (int64_t strip = 0; strip < panel.columns / kLanes; strip += kTileStrips) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        // Several tiles fetch a share each of the next panel.
        const Lookahead ahead{tiles == 1 ? kNear : panel.strip_bytes * (tiles + tile) / tiles,
                              ceil_div(kStepBytes<T>, tiles)};
        const Range part = rows.part(tile, tiles);
        const std::byte* first = packed.data + part.begin * input_row_bytes(panel.inputs);
        with_constant<kTileRows>(part.size(), [&]<int kRows>(Constant<kRows>) {
          multiply_tile<T, kRows, kTileStrips>(
              panel, strip, reinterpret_cast<const Element*>(first), ahead,
              sums + (part.begin - rows.begin) * kPanelColumns + strip * kLanes);
        });
      }
    }
  });
}
#endif

constexpr FloatKernels kKernels{{kLanes, kGroupRows, strip_bytes, pack, unpack, input_row_bytes,
                                 prepare, least_columns, multiply_panel}};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(FloatKernels)
