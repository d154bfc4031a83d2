#include "backends/cpu/ops/kernels.hpp"

#include <algorithm>

#include "backends/cpu/matmul/kernels.hpp"
#include "backends/cpu/ops/normalize.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

void convert(Row from, int64_t size, Row to) {
  constexpr int64_t kPiece = 512;
  alignas(Float) float values[kPiece];
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const int64_t count = std::min(kPiece, size - begin);
    read_row(from.from(begin), count, values);
    write_row(values, 1, count, to.from(begin));
  }
}

template <class Join>
void store_joined(PanelSums first, PanelSums second, int64_t rows, int64_t columns, Outputs out,
                  const Join& join) {
  constexpr int64_t kRowsAhead = 8;  // too far apart for the hardware to guess
  for (int64_t row = 0; row < rows; ++row, out.data += out.stride) {
    for_each_vector(columns, [&](int64_t column, auto... count) FOVEAL_INLINED {
      const auto biased = [&](PanelSums part) {
        if (part.sums == nullptr) return Float{};
        const Float sum = load(part.sums + row * kPanelColumns + column);
        return part.bias == nullptr ? sum : sum + load(part.bias + column);
      };
      const Float value = join(biased(first), biased(second));
      float* place = out.data + column;
      if (row + kRowsAhead < rows) __builtin_prefetch(place + kRowsAhead * out.stride, 1);
      store(place, out.add ? load(place, count...) + value : value, count...);
    });
  }
}

void finish_panel(PanelSums first, PanelSums second, Gate gate, int64_t rows, int64_t columns,
                  Outputs out) {
  const auto with = [&](const auto& join) {
    store_joined(first, second, rows, columns, out, join);
  };
  switch (gate.kind) {
    case Gate::kNone: return with([](Float x, Float) { return x; });
    case Gate::kSilu: return with([](Float x, Float y) { return swish(x, x) * y; });
    case Gate::kGelu:  // (1 + tanh(u)) / 2 is sigmoid(2 u)
      return with([](Float x, Float y) {
        return swish(x, x * polynomial(x * x, 0.0713548163F, 1.59576912F)) * y;
      });
    case Gate::kClampedSilu:
      return with([gate](Float x, Float y) {
        x = min(splat(gate.limit), x);
        return swish(x, x * gate.slope) * (clamp(y, -gate.limit, gate.limit) + 1);
      });
  }
}

void add_scaled(const float* x, float factor, int64_t size, float* out) {
  for_each_vector(size, [&](int64_t index, auto... count) {
    store(out + index, fma(load(x + index, count...), splat(factor), load(out + index, count...)),
          count...);
  });
}

constexpr TokenKernels kKernels{convert, normalize, finish_panel, add_scaled};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

namespace foveal::cpu {
template <>
const TokenKernels& compiled_kernels<TokenKernels, Target::FOVEAL_TARGET>() {
  return FOVEAL_NAMESPACE::kKernels;
}
}  // namespace foveal::cpu
