#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "backends/backends.hpp"
#include "backends/cpu/gemm/gemm.hpp"
#include "support/array.hpp"
#include "support/blocks.hpp"

namespace foveal {
namespace {

constexpr int64_t kInputs = 75;
constexpr int64_t kOutputs = 83;

/// Numbers whose products and sums float32 holds exactly.
test::Array filled(DType dtype, int64_t rows, int64_t columns, int64_t salt) {
  test::Array array(dtype, {rows, columns});
  for (int64_t index = 0; index < rows * columns; ++index) {
    array.set({index / columns, index % columns},
              static_cast<double>((index * index + salt) % 61 - 30) / 64);
  }
  return array;
}

struct ThreadCount {
  explicit ThreadCount(int count) { set_threads(count); }
  ~ThreadCount() { set_threads(0); }
};

Row row_of(const test::Array& array) { return foveal::row_of(*array, 0); }

Projection projection_of(const test::Array& array, std::optional<Row> bias = {}) {
  const Tensor& tensor = *array;
  const Format format = format_of(tensor.dtype);
  const int64_t size = size_of(tensor.dtype);
  return {
      {format, tensor.shape[0], tensor.shape[1], row_of(array).data, tensor.shape[1] * size, size},
      format,
      bias};
}

class Gemm : public testing::TestWithParam<DType> {
 protected:
  std::unique_ptr<ModelBackend> backend = cpu::make_model_backend();
  const std::array<test::Array, 2> matrices{filled(GetParam(), kOutputs, kInputs, 1),
                                            filled(GetParam(), kOutputs, kInputs, 2)};
  const test::Array bias = test::Array::of(GetParam(), std::vector<double>(kOutputs, 0.5));
  const std::array<Projection, 2> parts{projection_of(matrices[0], row_of(bias)),
                                        projection_of(matrices[1])};

  auto pack(Gate gate = {}) { return backend->pack(parts, gate, Residence::kCopied); }

  double product(const test::Array& x, int64_t row, int64_t part, int64_t output) const {
    double sum = part == 0 ? 0.5 : 0;
    for (int64_t input = 0; input < kInputs; ++input) {
      sum += x.get({row, input}) * matrices[part].get({output, input});
    }
    return sum;
  }
};

TEST_P(Gemm, StackedAndAdded) {
  const auto weights = pack();
  for (const int64_t rows : {1, 2, 3, 4, 5, 13, 17, 35}) {
    const test::Array x = filled(DType::kFloat32, rows, kInputs, 3);
    const test::Array out(DType::kFloat32, {rows, 2 * kOutputs});
    backend->project(*x, {}, *weights, *out, false);
    backend->project(*x, {}, *weights, *out, true);
    for (int64_t index = 0; index < rows * 2 * kOutputs; ++index) {
      const int64_t row = index / (2 * kOutputs);
      const int64_t column = index % (2 * kOutputs);
      ASSERT_EQ(out.get({row, column}), 2 * product(x, row, column / kOutputs, column % kOutputs));
    }
  }
}

TEST_P(Gemm, OnlyTheFirstOutputs) {
  const test::Array x = filled(DType::kFloat32, 2, kInputs, 3);
  const test::Array out(DType::kFloat32, {2, kOutputs});
  const auto weights = backend->pack(std::span(parts).first(1), {}, Residence::kCopied);
  backend->project(*x, {}, *weights, slice(*out, 1, {0, 64}), false);
  for (int64_t column = 0; column < 64; ++column)
    ASSERT_EQ(out.get({1, column}), product(x, 1, 0, column));
  for (int64_t column = 64; column < kOutputs; ++column)
    ASSERT_TRUE(std::isnan(out.get({1, column})));  // as the array was made
}

TEST_P(Gemm, Gated) {
  const test::Array x = filled(DType::kFloat32, 7, kInputs, 3);
  const test::Array out(DType::kFloat32, {7, kOutputs});
  backend->project(*x, {}, *pack({Gate::kSilu}), *out, false);
  for (int64_t index = 0; index < 7 * kOutputs; ++index) {
    const double gate = product(x, index / kOutputs, 0, index % kOutputs);
    const double wanted =
        gate / (1 + std::exp(-gate)) * product(x, index / kOutputs, 1, index % kOutputs);
    ASSERT_NEAR(out.get({index / kOutputs, index % kOutputs}), wanted, 2e-6 * std::abs(wanted));
  }
}

TEST_P(Gemm, EmbeddingReadsThePackedRows) {
  const std::vector<int64_t> tokens{0, 17, kOutputs - 1};
  const test::Array out(DType::kFloat32, {3, kInputs});
  backend->embed(*pack(), Tensor::of(tokens), 1, *out);
  for (int64_t index = 0; index < 3 * kInputs; ++index) {
    ASSERT_EQ(out.get({index / kInputs, index % kInputs}),
              matrices[0].get({tokens[index / kInputs], index % kInputs}));
  }
}

INSTANTIATE_TEST_SUITE_P(Types, Gemm,
                         testing::Values(DType::kFloat32, DType::kFloat16, DType::kBfloat16,
                                         DType::kFloat8E4M3, DType::kFloat8E5M2));

/// tests/python checks what the blocks decode to. Here that is the truth for their products.
class Blocks : public testing::TestWithParam<int> {
 protected:
  static constexpr int64_t kDepth = 768;
  static constexpr int64_t kRows = 41;

  std::vector<float> decode(const Weights& weights) {
    std::vector<int64_t> all(kOutputs);
    std::iota(all.begin(), all.end(), 0);
    std::vector<float> values(kOutputs * kDepth);
    backend->embed(weights, Tensor::of(all), 1,
                   {values.data(), DType::kFloat32, {kOutputs, kDepth}});
    return values;
  }

  std::vector<float> multiply(const Weights& weights, Range rows) {
    std::vector<float> out(rows.size() * kOutputs);
    backend->project(slice(*x, 0, rows), {}, weights,
                     {out.data(), DType::kFloat32, {rows.size(), kOutputs}}, false);
    return out;
  }

  const Format format = static_cast<Format>(GetParam());
  const FormatTraits& traits = traits_of(format);
  std::unique_ptr<ModelBackend> backend = cpu::make_model_backend();
  test::Array x{DType::kFloat32, {kRows, kDepth}};
  std::mt19937 random{1};
};

/// The first row of each side is extreme, which would overflow a 16-bit sum of too many products.
TEST_P(Blocks, GemmAndGemvAreExactForAnyNumberOfRows) {
  const int64_t row_bytes = kDepth / traits.block * traits.block_bytes;
  std::vector<std::byte> bytes(kOutputs * row_bytes);
  for (size_t index = 0; index < bytes.size(); ++index) {
    // Scales are finite, wherever they lie.
    const bool exponent = format == Format::kMxfp4 && index % 17 == 0;
    const auto bits = static_cast<int64_t>(index) < row_bytes ? 0xff : random();
    bytes[index] =
        static_cast<std::byte>(exponent ? 120 + random() % 8 : bits & (index % 2 ? 0xbf : 0xff));
  }
  for (int64_t index = 0; index < kRows * kDepth; ++index) {  // which eight bits hold exactly
    const auto level =
        static_cast<double>(index % 32 == 5 || index < kDepth ? 0 : random() % 255) - 127;
    x.set({index / kDepth, index % kDepth}, std::ldexp(level, static_cast<int>(index / 32 % 3)));
  }
  const Projection stored{test::matrix_of(format, kOutputs, kDepth, bytes), format};
  const auto weights = backend->pack({&stored, 1}, {}, Residence::kCopied);
  const std::vector<float> decoded = decode(*weights);
  const std::vector<float> all = multiply(*weights, {0, kRows});
  for (int64_t index = 0; index < kRows * kOutputs; ++index) {
    double sum = 0;
    double size = 0;
    for (int64_t input = 0; input < kDepth; ++input) {
      const double term =
          x.get({index / kOutputs, input}) * decoded[index % kOutputs * kDepth + input];
      sum += term;
      size += std::abs(term);
    }
    ASSERT_NEAR(all[index], sum, 1e-6 * size);
  }
  for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 23, 24, 25, 32, 33}) {
    for (const int threads : {1, 2}) {  // which take whole panels, and parts
      const ThreadCount count(threads);
      EXPECT_EQ(multiply(*weights, {0, rows}),
                std::vector(all.begin(), all.begin() + rows * kOutputs));
    }
  }
  EXPECT_EQ(multiply(*backend->pack({&stored, 1}, {}, Residence::kMapped), {0, kRows}), all);
}

INSTANTIATE_TEST_SUITE_P(Formats, Blocks,
                         testing::Range(static_cast<int>(Format::kQ8_0),
                                        static_cast<int>(Format::kInt8)));

using QuantizedBlocks = Blocks;

TEST_P(QuantizedBlocks, LoseNoMoreThanTheirBitsMust) {
  test::Array plain(DType::kFloat32, {kOutputs, kDepth});
  for (int64_t index = 0; index < kOutputs * kDepth; ++index) {
    plain.set({index / kDepth, index % kDepth}, static_cast<double>(random() % 2001) / 1000 - 1);
  }
  Projection projection = projection_of(plain);
  projection.format = format;
  const std::vector<float> decoded =
      decode(*backend->pack({&projection, 1}, {}, Residence::kCopied));
  double squares = 0;
  for (int64_t index = 0; index < kOutputs * kDepth; ++index) {
    squares += std::pow(decoded[index] - plain.get({index / kDepth, index % kDepth}), 2);
  }
  const double step = 2.0 / ((1 << traits.bits) - 1);
  EXPECT_LT(squares / (kOutputs * kDepth), 1.05 * step * step / 12);
}

INSTANTIATE_TEST_SUITE_P(Formats, QuantizedBlocks,
                         testing::Values(static_cast<int>(Format::kQ8_0),
                                         static_cast<int>(Format::kQ5_0),
                                         static_cast<int>(Format::kQ4_K),
                                         static_cast<int>(Format::kQ6_K)));

/// Bell-shaped values, with one in 97 that is `outlier` times as large.
std::vector<float> bell(int64_t count, float outlier, std::mt19937& random) {
  std::vector<float> values(count);
  for (int64_t index = 0; float& value : values) {
    for (int term = 0; term < 4; ++term) value += static_cast<float>(random() % 2001) / 1000 - 1;
    if (index++ % 97 == 0) value *= outlier;
  }
  return values;
}

/// A matrix of floats, packed in any format for made-up NUMA nodes.
struct Product {
  Product(Format format, int64_t outputs, int64_t inputs, const std::vector<cpu::NodeShares>& nodes)
      : outputs(outputs), inputs(inputs) {
    const Projection projection{{Format::kFloat32, outputs, inputs,
                                 reinterpret_cast<const std::byte*>(matrix.data()), 4 * inputs, 4},
                                format};
    weights = cpu::WeightPacker(nodes).pack({&projection, 1}, {}, Residence::kCopied);
  }

  std::vector<float> multiply(int64_t rows) const {
    std::vector<float> out(rows * outputs);
    cpu::Gemm gemm;
    gemm.clear();
    gemm.add(*weights, {0, rows}, out.data(), outputs, false);
    gemm.run(rows, [&](int64_t row) { return &x[row * inputs]; }, {});
    return out;
  }

  static constexpr int64_t kRows = 101;
  int64_t outputs, inputs;
  std::mt19937 random{1};
  std::vector<float> matrix = bell(outputs * inputs, 10, random);
  std::vector<float> x = bell(kRows * inputs, 100, random);
  std::unique_ptr<Weights> weights;
};

const std::vector<cpu::NodeShares> kOneNode{{0, {0, 1}}};

TEST(Int8Blocks, OutliersCostNoMoreThanRoundingABellDoes) {
  for (const int64_t inputs : {128, 576, 1024 + 96}) {
    const Product product(Format::kInt8, kOutputs, inputs, kOneNode);
    const std::vector<float> found = product.multiply(20);
    std::vector<float> row(inputs);
    double errors = 0;
    double squares = 0;
    for (int64_t index = 0; index < std::ssize(found); ++index) {
      const float* x = &product.x[index / kOutputs * inputs];
      const double sum =
          std::inner_product(x, x + inputs, &product.matrix[index % kOutputs * inputs], 0.0);
      errors += std::pow(found[index] - sum, 2);
      squares += sum * sum;
    }
    // Each side has 127 steps for at most 3.3 standard deviations.
    EXPECT_LT(errors / squares, 2 * std::pow(3.3 / 127, 2) / 12);

    const std::vector<int64_t> last{kOutputs - 1};
    cpu::make_model_backend()->embed(*product.weights, Tensor::of(last), 2,
                                     {row.data(), DType::kFloat32, {1, inputs}});
    for (int64_t input = 0; input < inputs; ++input) {
      ASSERT_NEAR(row[input], 2 * product.matrix[last[0] * inputs + input], 0.2);
    }
  }
}

/// A row that equals a column makes the largest sum that there can be.
TEST(Int16Blocks, AreAsExactAsFloat16AndNeverOverflow) {
  for (const int64_t inputs : {32, 384, 1024 + 96}) {
    Product product(Format::kInt16, kOutputs, inputs, kOneNode);
    std::copy_n(product.matrix.begin(), inputs, product.x.begin());
    const std::vector<float> found = product.multiply(20);
    for (int64_t index = 0; index < std::ssize(found); ++index) {
      const float* x = &product.x[index / kOutputs * inputs];
      const float* weights = &product.matrix[index % kOutputs * inputs];
      const auto dot = [&](const float* a, const float* b) {
        return std::inner_product(a, a + inputs, b, 0.0);
      };
      ASSERT_NEAR(found[index], dot(x, weights),
                  1e-4 * std::sqrt(dot(x, x) * dot(weights, weights)));
    }
  }
}

TEST(IntegerBlocks, WhatIsNotFiniteStaysSo) {
  for (const Format format : {Format::kInt8, Format::kInt16}) {
    Product product(format, kOutputs, 576, kOneNode);
    product.x[550] = INFINITY;
    const std::vector<float> found = product.multiply(2);
    for (int64_t index = 0; index < 2 * kOutputs; ++index) {
      ASSERT_EQ(std::isnan(found[index]), index < kOutputs);
    }
  }
}

TEST(SlicedBlocks, GiveTheSameBitsForAnyNodesRowsAndThreads) {
  constexpr int64_t kWide = 3 * 64 + 20;
  // The second node is too small for a panel.
  const std::vector<cpu::NodeShares> nodes{{0, {0, 4}}, {1, {4, 5}}, {3, {5, 16}}};
  for (const Format format : {Format::kFloat32, Format::kQ8_0, Format::kInt8, Format::kInt16}) {
    const ThreadCount one(1);
    const std::vector<float> all = Product(format, kWide, 544, kOneNode).multiply(Product::kRows);
    const Product sliced(format, kWide, 544, nodes);
    for (const int threads : {1, 16}) {
      const ThreadCount count(threads);
      for (const int64_t rows : {1, 2, 3, 4, 5, 6, 7, 11, 12, 33, 101}) {
        ASSERT_EQ(sliced.multiply(rows), std::vector(all.begin(), all.begin() + rows * kWide));
      }
    }
  }
}

}  // namespace
}  // namespace foveal
