// Arrays for tests, with a number codec that shares nothing with the kernels.
#pragma once

#include <span>
#include <vector>

#include "foveal/tensor.hpp"

namespace foveal::test {

/// The nearest number that `dtype` holds.
double rounded(double value, DType dtype);

/// How an array lies in memory.
enum class Strides {
  kRowMajor,
  kPermuted,  // the middle axes swapped
  kSliced,    // a part of a larger array, at an odd address
  kScattered  // every other element of the last axis, backwards
};

/// Owns a tensor. Floating-point elements, and the gaps between them, begin as NaN.
class Array {
 public:
  Array(DType dtype, std::vector<int64_t> shape, Strides strides = Strides::kRowMajor);
  Array(Array&&) = default;
  Array& operator=(Array&&) = default;

  static Array of(DType dtype, std::span<const double> values);
  static Array indices(DType dtype, std::span<const int64_t> values);

  const Tensor& operator*() const { return tensor_; }
  double get(std::initializer_list<int64_t> index) const;
  void set(std::initializer_list<int64_t> index, double value);

 private:
  std::byte* address(std::initializer_list<int64_t> index) const;

  std::vector<std::byte> memory_;
  Tensor tensor_;
};

}  // namespace foveal::test
