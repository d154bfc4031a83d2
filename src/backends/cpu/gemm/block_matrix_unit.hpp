// Quantized GEMM on AMX. Each group of weights has a scale of its own, so each dot is stored,
// and scaled in vector registers while the next ones are under way.
#pragma once

#include "backends/cpu/gemm/activations.hpp"
#include "backends/cpu/simd/amx.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Wide is a unit of signed bytes. A tile that is a row short reads the first row of the next.
template <class Wide>
class MatrixTiles {
 public:
  static constexpr int kMostRows = amx::kRows;
  /// Of a GEMM. With fewer, the vector registers are faster.
  static constexpr int kFewestRows = 24;

  explicit MatrixTiles(int64_t longest) {
    amx::Shapes shapes;
    for (const int turn : {0, 1}) {
      shapes.set(kDots + turn, longest);
      shapes.set(kLeft + turn, longest, 4 * kSteps);
      shapes.set(kRight + turn, kSteps);
    }
    amx::configure(shapes);
  }
  MatrixTiles(const MatrixTiles&) = delete;
  MatrixTiles& operator=(const MatrixTiles&) = delete;
  ~MatrixTiles() { amx::release(); }

  template <class Lookahead>
  static void multiply(int64_t rows, const Wide* weights, int64_t units, const QuantizedRow* packed,
                       bool add, float* out, Lookahead& ahead) {
    for (int strip = 0; strip < kChunkStrips; ++strip) {
      multiply_strip(rows, weights + strip, units, packed, add, out + strip * kLanes, ahead);
    }
  }

 private:
  static constexpr int kGroups = Wide::kKind.groups;
  static constexpr int kSteps = kUnitSteps / kGroups;
  static constexpr int kDots = 0;  // the first of two registers each, which take turns
  static constexpr int kLeft = 2;
  static constexpr int kRight = 4;
  static constexpr int kLeastRows = 11;  // of a tile: 33 rows make three

  template <class Visitor>
  FOVEAL_INLINE static void for_each_row(int64_t rows, const Visitor& visit) {
    [&]<int... kRow>(std::integer_sequence<int, kRow...>) FOVEAL_INLINED {
      (void)(((kRow < kLeastRows || kRow < rows) && (visit(kRow), true)) && ...);
    }(std::make_integer_sequence<int, kMostRows>());
  }

  template <class Lookahead>
  [[gnu::noinline]] static void multiply_strip(int64_t rows, const Wide* weights, int64_t units,
                                               const QuantizedRow* packed, bool add, float* out,
                                               Lookahead& lookahead) {
    Lookahead ahead = lookahead;
    const int64_t groups = units * kGroups;
    Int dots[4][kMostRows];
    Float sums[kMostRows] = {};
    if (add)
      for_each_row(rows,
                   [&](int row) FOVEAL_INLINED { sums[row] = load(out + row * kPanelColumns); });

    // Group n is multiplied as n - 1 is stored and n - 2 scaled.
    const auto advance = [&]<int kTurn>(Constant<kTurn>, int64_t index) FOVEAL_INLINED {
      constexpr int kGroup = kTurn % kGroups;
      if (index < groups) {
        amx::load<kLeft + kTurn>(Matrix<const int8_t>{
            packed->levels[index / kGroups] + kGroup * 4 * kSteps, kSize<QuantizedRow>});
        amx::load<kRight + kTurn>(Matrix<const Words>{
            weights[index / kGroups * kChunkStrips].steps + kGroup * kSteps, 1});
        amx::zero<kDots + kTurn>();
        amx::dot<amx::Product::kSigned, kDots + kTurn, kLeft + kTurn, kRight + kTurn>();
      }
      if (index >= 1 && index <= groups)
        amx::store<kDots + 1 - kTurn>(Matrix<Int>{dots[(index - 1) & 3], 1});
      if (index < 2 || index >= groups + 2) return;
      const int64_t unit = (index - 2) / kGroups;
      if (kGroup == 0 && unit % kChunkStrips == 0) ahead.step();
      const Int* stored = dots[(index - 2) & 3];
      for_each_row(rows, [&](int row) FOVEAL_INLINED {
        add_scaled(sums[row], to_float(stored[row]), packed[row], unit,
                   weights[unit * kChunkStrips], kGroup);
      });
    };
    for (int64_t index = 0; index < groups + 2; index += 2) {
      advance(Constant<0>{}, index);
      advance(Constant<1>{}, index + 1);
    }
    for_each_row(rows,
                 [&](int row) FOVEAL_INLINED { store(out + row * kPanelColumns, sums[row]); });
    lookahead.wanted = ahead.wanted;
  }
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
