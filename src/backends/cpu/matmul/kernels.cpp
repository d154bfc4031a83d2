#include "backends/cpu/matmul/kernels.hpp"

#include <algorithm>

#include "backends/cpu/arena.hpp"
#include "backends/cpu/simd/dot.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int64_t kPanelColumns = int64_t{kTileStrips} * kLanes;

int64_t panel_elements(int64_t inputs) {
  return round_up(inputs, kOperandElements) * kPanelColumns;
}

/// An odd number of cache lines, so that the rows of a tile fall in different cache sets.
int64_t left_row_bytes(int64_t inputs) {
  return (ceil_div(inputs * kSize<Element>, kCacheLine) | 1) * kCacheLine;
}

template <class Visitor>
void with_weight_storage(DType dtype, const Visitor& visit) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    visit(Bfloat16{});
  } else {
    with_storage(dtype, visit);
  }
}

/// Which part, and which of its outputs, a packed column holds. Padding holds none.
std::pair<const Projection*, int64_t> source_of(std::span<const Projection> parts, Fusion fusion,
                                                int64_t column) {
  if (fusion == Fusion::kSiluGated) {
    constexpr int64_t kHalf = kPanelColumns / 2;
    parts = parts.subspan(column / kHalf % 2, 1);
    column = column / kPanelColumns * kHalf + column % kHalf;
  }
  for (const Projection& part : parts) {
    if (column < part.weight.shape[0]) return {&part, column};
    column -= part.weight.shape[0];
  }
  return {nullptr, 0};
}

template <class T>
void pack_strip(const std::array<const std::byte*, kLanes>& rows, int64_t inputs, T* strip) {
  for (int64_t input = 0; input < inputs; input += kOperandElements) {
    auto square = generate<kLanes>([&](int lane) {
      if (rows[lane] == nullptr) return Operand{};
      return load_operand<T>(rows[lane] + input * kSize<T>, inputs - input);
    });
    transpose(square);
    for (int64_t step = 0; step < kLanes; ++step) {
      using Encoding = std::conditional_t<std::is_same_v<T, Element>, float, T>;
      store<Encoding>(strip + (input + step * kPack) * kPanelColumns, square[step]);
    }
  }
}

void pack(std::span<const Projection> parts, PackedWeights& weights, int64_t panel) {
  for (int64_t strip = 0; strip < kTileStrips; ++strip) {
    std::array<const std::byte*, kLanes> rows{};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t column = panel * kPanelColumns + strip * kLanes + lane;
      const auto [part, output] = source_of(parts, weights.fusion, column);
      if (part == nullptr) continue;
      rows[lane] = row_of(part->weight, output).data;
      if (part->bias) weights.bias[column] = read_one(row_of(*part->bias, 0).from(output));
    }
    with_weight_storage(weights.dtype, [&]<class T>(T) {
      auto* first = reinterpret_cast<T*>(weights.memory.data() + panel * weights.panel_bytes);
      pack_strip(rows, weights.inputs, first + strip * kOperandElements);
    });
  }
}

void embed(const PackedWeights& table, int64_t token, float* out) {
  with_weight_storage(table.dtype, [&]<class T>(T) {
    const T* column = reinterpret_cast<const T*>(table.memory.data() +
                                                 token / kPanelColumns * table.panel_bytes) +
                      token % kPanelColumns * kPack;
    for (int64_t input = 0; input < table.inputs; input += kLanes) {
      const auto gathered = generate<kLanes>([&](int lane) {
        return column[(input + lane - lane % kPack) * kPanelColumns + lane % kPack];
      });
      store(out + input, load<T>(gathered.data()), table.inputs - input);
    }
  });
}

void prepare(const Tensor& x, Range rows, std::byte* left) {
  const int64_t inputs = x.shape[1];
  with_storage(x.dtype, [&]<class T>(T) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      to_elements<T>(row_of(x, row).data, inputs,
                     reinterpret_cast<Element*>(left + row * left_row_bytes(inputs)));
    }
  });
}

void finish_row(const Product& product, int64_t row, int64_t panel,
                std::span<Float, kTileStrips> sums) {
  const PackedWeights& weights = product.weights;
  for (int64_t strip = 0; strip < kTileStrips && !weights.bias.empty(); ++strip) {
    sums[strip] += load(&weights.bias[panel * kPanelColumns + strip * kLanes]);
  }
  const bool gated = weights.fusion == Fusion::kSiluGated;
  const int64_t strips = gated ? kTileStrips / 2 : kTileStrips;
  float* out = static_cast<float*>(product.out.data) + row * product.out.strides[0];
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t column = (panel * strips + strip) * kLanes;
    const int64_t left = weights.outputs - column;
    if (left <= 0) break;
    const Float value = gated ? silu(sums[strip]) * sums[strip + strips] : sums[strip];
    store(out + column, product.add ? load(out + column, left) + value : value, left);
  }
}

template <class T, int kRows>
[[gnu::noinline]] void multiply_tile(const Product& product, int64_t first_row, int64_t panel) {
  constexpr int64_t kStepBytes = kPanelColumns * kPack * kSize<T>;
  constexpr int64_t kPrefetchDistance = 3072;  // also crosses the pages at which hardware stops
  const PackedWeights& weights = product.weights;
  const int64_t stride = left_row_bytes(weights.inputs) / kSize<Element>;
  const std::byte* right = weights.memory.data() + panel * weights.panel_bytes;
  const auto sums = multiply<kRows, kTileStrips>(
      reinterpret_cast<const Element*>(product.left) + first_row * stride, stride,
      ceil_div(weights.inputs, kPack), [&](int64_t step) {
        const std::byte* strips = right + step * kStepBytes;
        FOVEAL_UNROLL
        for (int64_t line = 0; line < kStepBytes; line += kCacheLine) {
          __builtin_prefetch(strips + kPrefetchDistance + line);
        }
        return generate<kTileStrips>([&](int strip) {
          return load_operand<T>(strips + strip * (kStepBytes / kTileStrips));
        });
      });
  Float tile[kRows][kTileStrips];  // indexing the sums themselves would put them in memory
  store_sums(sums, reinterpret_cast<float*>(tile), kPanelColumns, false);
  for (int row = 0; row < kRows; ++row) finish_row(product, first_row + row, panel, tile[row]);
}

void multiply_panels(const Product& product, Range rows, Range panels) {
  const int64_t tiles = ceil_div(rows.size(), kTileRows);
  with_weight_storage(product.weights.dtype, [&]<class T>(T) {
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Range part = rows.part(tile, tiles);
        with_constant<kTileRows>(part.size(), [&]<int kRows>(Constant<kRows>) {
          multiply_tile<T, kRows>(product, part.begin, panel);
        });
      }
    }
  });
}

constexpr MatmulKernels kKernels{kTileRows, kPanelColumns,  panel_elements, pack,
                                 embed,     left_row_bytes, prepare,        multiply_panels};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const MatmulKernels& compiled_kernels<MatmulKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
