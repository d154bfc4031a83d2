#include <gtest/gtest.h>

#include <cmath>

#include "backends/cpu/model_backend.hpp"
#include "support/array.hpp"

namespace foveal {
namespace {

constexpr int64_t kInputs = 75;
constexpr int64_t kOutputs = 83;

/// Numbers that every type holds exactly.
test::Array filled(DType dtype, int64_t rows, int64_t columns, int64_t salt) {
  test::Array array(dtype, {rows, columns});
  for (int64_t index = 0; index < rows * columns; ++index) {
    array.set({index / columns, index % columns},
              static_cast<double>((index * index + salt) % 61 - 30) / 64);
  }
  return array;
}

class Matmul : public testing::TestWithParam<DType> {
 protected:
  std::unique_ptr<ModelBackend> backend = cpu::make_model_backend();
  const std::array<test::Array, 2> matrices{filled(GetParam(), kOutputs, kInputs, 1),
                                            filled(GetParam(), kOutputs, kInputs, 2)};
  const test::Array bias = test::Array::of(GetParam(), std::vector<double>(kOutputs, 0.5));
  const std::array<Projection, 2> parts{{{*matrices[0], *bias}, {*matrices[1], {}}}};

  double product(const test::Array& x, int64_t row, int64_t part, int64_t output) const {
    double sum = part == 0 ? 0.5 : 0;
    for (int64_t input = 0; input < kInputs; ++input) {
      sum += x.get({row, input}) * matrices[part].get({output, input});
    }
    return sum;
  }
};

TEST_P(Matmul, StackedAndAdded) {
  const auto weights = backend->pack(parts, Fusion::kStacked);
  for (const int64_t rows : {1, 2, 3, 4, 5, 13}) {
    const test::Array x = filled(DType::kFloat32, rows, kInputs, 3);
    const test::Array out(DType::kFloat32, {rows, 2 * kOutputs});
    backend->project(*x, *weights, *out, false);
    backend->project(*x, *weights, *out, true);
    for (int64_t index = 0; index < rows * 2 * kOutputs; ++index) {
      const int64_t row = index / (2 * kOutputs);
      const int64_t column = index % (2 * kOutputs);
      ASSERT_EQ(out.get({row, column}), 2 * product(x, row, column / kOutputs, column % kOutputs));
    }
  }
}

TEST_P(Matmul, Gated) {
  const test::Array x = filled(DType::kBfloat16, 7, kInputs, 3);
  const test::Array out(DType::kFloat32, {7, kOutputs});
  backend->project(*x, *backend->pack(parts, Fusion::kSiluGated), *out, false);
  for (int64_t index = 0; index < 7 * kOutputs; ++index) {
    const double gate = product(x, index / kOutputs, 0, index % kOutputs);
    const double wanted =
        gate / (1 + std::exp(-gate)) * product(x, index / kOutputs, 1, index % kOutputs);
    ASSERT_NEAR(out.get({index / kOutputs, index % kOutputs}), wanted, 2e-6 * std::abs(wanted));
  }
}

TEST_P(Matmul, EmbeddingReadsThePackedRows) {
  const std::vector<int64_t> tokens{0, 17, kOutputs - 1};
  const test::Array out(DType::kFloat32, {3, kInputs});
  backend->embed(*backend->pack(parts, Fusion::kStacked), Tensor::of(tokens), *out);
  for (int64_t index = 0; index < 3 * kInputs; ++index) {
    ASSERT_EQ(out.get({index / kInputs, index % kInputs}),
              matrices[0].get({tokens[index / kInputs], index % kInputs}));
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Matmul,
                         testing::Values(DType::kFloat32, DType::kFloat16, DType::kBfloat16));

}  // namespace
}  // namespace foveal
