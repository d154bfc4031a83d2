// The micro-kernel of targets with AMX. A row's sums never depend on how many rows there are.
#pragma once

#include "backends/cpu/simd/amx.hpp"
#include "backends/cpu/simd/dot.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// The right-hand matrix. Strides count operands.
struct Strips {
  const Operand* data;
  int64_t strip_stride;
  int64_t step_stride = 1;

  Strips from(int64_t strip, int64_t step) const {
    return {data + strip * strip_stride + step * step_stride, strip_stride, step_stride};
  }
  Matrix<const Operand> operator[](int64_t strip) const {
    return {from(strip, 0).data, step_stride};
  }
};

/// Holds the thread's matrix registers from its first product on.
/// Four are for sums, as two halves of the rows by two strips or, if there are few rows, one by
/// four.
class MatrixUnit {
 public:
  MatrixUnit() = default;
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;
  ~MatrixUnit() {
    if (rows_ != 0) amx::release();
  }

  /// out = left . right, or out += that, for up to kGroupRows rows. `left` is read in whole blocks
  /// of 16 steps, and must be finite there. prefetch(loads) is told of each block's loads from the
  /// right.
  template <amx::Product kProduct = amx::Product::kBfloat16, class Left, class Sum, class Prefetch>
  FOVEAL_INLINE void multiply(Matrix<Left> left, int64_t rows, Strips right, int64_t strips,
                              Range steps, Matrix<Sum> out, bool add, const Prefetch& prefetch) {
    if (rows != rows_) shape(rows);
    // Between products, a Python signal handler may have used the registers.
    if (!amx::is_configured(shapes_)) amx::configure(shapes_);
    const auto by_halves = [&]<int kHalves>(Constant<kHalves>) FOVEAL_INLINED {
      int64_t strip = 0;
      const auto by_strips = [&]<int kStrips>(Constant<kStrips>) FOVEAL_INLINED {
        for (; strip + kStrips <= strips; strip += kStrips) {
          multiply_tile<kProduct, kHalves, kStrips>(left, right.from(strip, 0), steps,
                                                    out.from(0, strip * kLanes), add, prefetch);
        }
      };
      by_strips(Constant<4 / kHalves>{});
      by_strips(Constant<1>{});
    };
    with_constant<2>(ceil_div(rows, amx::kRows), by_halves);
  }

 private:
  static constexpr int kLeft = 4;  // the first of two registers each
  static constexpr int kRight = 6;

  void shape(int64_t rows) {
    const int64_t upper = std::min<int64_t>(rows, amx::kRows);
    const int64_t lower = rows > upper ? rows - upper : upper;
    for (const int index : {0, 1, kLeft}) shapes_.set(index, upper);
    for (const int index : {2, 3, kLeft + 1}) shapes_.set(index, lower);
    for (const int index : {kRight, kRight + 1}) shapes_.set(index, amx::kSteps);
    rows_ = rows;
  }

  /// A copy of a block with zeros for the unwanted steps, which may hold NaN or not exist.
  [[gnu::noinline]] static Strips pad(Strips right, int strips, int64_t first, Range steps,
                                      Operand* copy) {
    for (int strip = 0; strip < strips; ++strip) {
      for (int64_t step = first; step < first + amx::kSteps; ++step) {
        copy[strip * amx::kSteps + step - first] =
            steps.begin <= step && step < steps.end ? *right[strip][step] : Operand{};
      }
    }
    return {copy, amx::kSteps};
  }

  template <amx::Product kProduct, int kHalves, int kStrips, class Left, class Sum, class Prefetch>
  FOVEAL_INLINE void multiply_tile(Matrix<Left> left, Strips right, Range steps, Matrix<Sum> out,
                                   bool add, const Prefetch& prefetch) {
    const auto for_each_register = [&](const auto& visit) FOVEAL_INLINED {
      for_each_sum<kHalves, kStrips>([&](auto half, auto strip) FOVEAL_INLINED {
        visit(Constant<2 * half() + strip()>{}, out.from(half() * amx::kRows, strip() * kLanes));
      });
    };
    for_each_register([&](auto index, Matrix<Sum> sums) FOVEAL_INLINED {
      add ? amx::load<index()>(sums) : amx::zero<index()>();
    });
    for (int64_t step = steps.begin & -amx::kSteps; step < steps.end; step += amx::kSteps) {
      prefetch(kStrips * amx::kSteps);
      Strips block = right.from(0, step);
      if (step < steps.begin || step + amx::kSteps > steps.end) [[unlikely]] {
        block = pad(right, kStrips, step, steps, padded_);
      }
      for_each_sum<kHalves, kStrips>([&](auto half, auto strip) FOVEAL_INLINED {
        constexpr int kOwnLeft = kLeft + half();
        constexpr int kOwnRight = kRight + strip() % 2;
        if (strip() == 0)
          amx::load<kOwnLeft>(left.from(half() * amx::kRows, step * 4 / kSize<Left>));
        if (half() == 0) amx::stream<kOwnRight>(block[strip()]);
        amx::dot<kProduct, 2 * half() + strip(), kOwnLeft, kOwnRight>();
      });
    }
    for_each_register([](auto index, Matrix<Sum> sums)
                          FOVEAL_INLINED { amx::store<index()>(sums); });
  }

  int64_t rows_ = 0;
  amx::Shapes shapes_;
  Operand padded_[4 * amx::kSteps];
};

/// Multiplies registers alone, for the peak. Returns the number of steps of a row and a strip.
template <amx::Product kProduct>
double exercise_matrix_unit(int64_t rounds) {
  amx::Shapes shapes;
  for (int index = 0; index < 8; ++index) shapes.set(index, amx::kRows);
  amx::configure(shapes);
  for (int64_t round = 0; round < rounds; ++round) {
    for_each_sum<2, 2>([](auto half, auto strip) FOVEAL_INLINED {
      amx::dot<kProduct, 2 * half() + strip(), 4 + half(), 6 + strip()>();
    });
  }
  amx::release();
  return 4.0 * amx::kRows * amx::kSteps * static_cast<double>(rounds);
}

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
