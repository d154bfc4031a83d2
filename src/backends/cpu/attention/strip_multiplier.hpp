// A group of rows times packed strips [strip][step], while the next tile is being fetched.
#pragma once

#include "backends/cpu/attention/prefetch.hpp"
#include "backends/cpu/simd/matrix.hpp"
#ifdef FOVEAL_MATRIX_UNIT
#include "backends/cpu/simd/matrix_unit.hpp"
#endif

namespace foveal::cpu::FOVEAL_NAMESPACE {

#ifdef FOVEAL_MATRIX_UNIT
class StripMultiplier {
 public:
  [[gnu::noinline]] void multiply(Matrix<Element> left, int64_t rows, Matrix<Operand> right,
                                  int64_t strips, int64_t steps, Matrix<float> out, bool add,
                                  Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    unit_.multiply(left, rows, {right.data, right.stride}, strips, {0, steps}, out, add,
                   [&](int loads) FOVEAL_INLINED { ahead.burst(loads / kTileStrips); });
    prefetcher = ahead;
  }

 private:
  MatrixUnit unit_;
};
#else
class StripMultiplier {
 public:
  static void multiply(Matrix<Element> left, int64_t rows, Matrix<Operand> right, int64_t strips,
                       int64_t steps, Matrix<float> out, bool add, Prefetcher& prefetcher) {
    with_constant<kTileRows>(rows, [&]<int kRowCount>(Constant<kRowCount>) {
      int64_t strip = 0;
      while (strip < strips) {
        // Two tiles of middling width beat a full one and a single strip.
        const int64_t left_over = strips - strip;
        const int64_t wanted = left_over == kTileStrips + 1 ? ceil_div(left_over, 2) : left_over;
        with_constant<kTileStrips>(wanted, [&]<int kStrips>(Constant<kStrips>) {
          const auto tile = prefetcher.sparse() ? multiply_tile<kRowCount, kStrips, false>
                                                : multiply_tile<kRowCount, kStrips, true>;
          tile(left, right.from(strip), steps, out.from(0, strip * kLanes), add, prefetcher);
          strip += kStrips;
        });
      }
    });
  }

 private:
  template <int kRowCount, int kStrips, bool kPrefetchEachStep>
  static void multiply_tile(Matrix<Element> left, Matrix<Operand> right, int64_t steps,
                            Matrix<float> out, bool add, Prefetcher& prefetcher) {
    if constexpr (!kPrefetchEachStep) prefetcher.burst(steps);
    Prefetcher ahead = prefetcher;
    const auto sums = FOVEAL_NAMESPACE::multiply<kRowCount, kStrips>(
        left.data, left.stride, steps, [&](int64_t step) {
          if constexpr (kPrefetchEachStep) ahead.step();
          return generate<kStrips>([&](int strip) { return right[strip][step]; });
        });
    if constexpr (kPrefetchEachStep) prefetcher = ahead;
    if (add) {
      store_sums(sums, out.data, out.stride, true);
    } else {
      store_sums(sums, out.data, out.stride, false);
    }
  }
};
#endif

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
