#include "support/array.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/dtype.hpp"

namespace foveal::test {
namespace {

struct Format {
  int exponent_bits;
  int mantissa_bits;

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  uint64_t sign() const { return uint64_t{1} << (exponent_bits + mantissa_bits); }
  uint64_t infinity() const { return sign() - (uint64_t{1} << mantissa_bits); }
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return {5, 10};
    case DType::kBfloat16: return {8, 7};
    case DType::kFloat8E4M3: return {4, 3};
    case DType::kFloat8E5M2: return {5, 2};
    default: return {8, 23};
  }
}

uint64_t encode(double value, DType dtype) {
  if (dtype >= DType::kBool) return static_cast<int64_t>(value);
  if (dtype == DType::kFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  const Format format = format_of(dtype);
  const uint64_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isnan(value)) return format.sign() - 1;
  if (std::isinf(value)) return sign | format.infinity();
  const int exponent = std::max(std::ilogb(value), format.least_exponent());
  const auto steps = std::llrint(std::ldexp(std::abs(value), format.mantissa_bits - exponent));
  return sign | (((exponent - format.least_exponent()) << format.mantissa_bits) + steps);
}

double decode(uint64_t bits, DType dtype) {
  if (dtype == DType::kInt32) return static_cast<int32_t>(bits);
  if (dtype >= DType::kBool) return static_cast<double>(bits);
  const Format format = format_of(dtype);
  const double sign = (bits & format.sign()) != 0 ? -1 : 1;
  const uint64_t magnitude = bits & (format.sign() - 1);
  if (magnitude == format.sign() - 1) return NAN;
  if (dtype != DType::kFloat8E4M3 && magnitude >= format.infinity()) {
    return magnitude == format.infinity() ? sign * INFINITY : NAN;
  }
  const int doublings = std::max(static_cast<int>(magnitude >> format.mantissa_bits) - 1, 0);
  const uint64_t steps = magnitude - (static_cast<uint64_t>(doublings) << format.mantissa_bits);
  return sign * std::ldexp(steps, doublings + format.least_exponent() - format.mantissa_bits);
}

}  // namespace

double rounded(double value, DType dtype) { return decode(encode(value, dtype), dtype); }

Array::Array(DType dtype, std::vector<int64_t> shape, Strides strides)
    : tensor_(nullptr, dtype, shape) {
  const int last = tensor_.rank - 1;
  std::vector<int> order(shape.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (strides == Strides::kPermuted && last >= 2) std::swap(order[1], order[2]);
  int64_t elements = strides == Strides::kScattered ? 2 : 1;
  for (const int axis : order) {
    tensor_.strides[axis] = elements;
    elements *= shape[axis] + (strides == Strides::kSliced && axis + 2 > last ? 3 : 0);
  }
  int64_t first = strides == Strides::kSliced ? 1 : 0;
  if (strides == Strides::kScattered && elements > 0) {
    first = (shape[last] - 1) * 2;
    tensor_.strides[last] = -2;
  }
  memory_.assign(elements * size_of(dtype), std::byte{0xff});
  if (elements > 0) tensor_.data = &memory_[first * size_of(dtype)];
}

Array Array::of(DType dtype, std::span<const double> values) {
  Array array(dtype, {std::ssize(values)});
  for (int64_t index = 0; index < std::ssize(values); ++index) array.set({index}, values[index]);
  return array;
}

Array Array::indices(DType dtype, std::span<const int64_t> values) {
  return of(dtype, std::vector<double>(values.begin(), values.end()));
}

std::byte* Array::address(std::initializer_list<int64_t> index) const {
  const int64_t offset =
      std::inner_product(index.begin(), index.end(), tensor_.strides.begin(), int64_t{0});
  return static_cast<std::byte*>(tensor_.data) + offset * size_of(tensor_.dtype);
}

double Array::get(std::initializer_list<int64_t> index) const {
  uint64_t bits = 0;
  std::memcpy(&bits, address(index), size_of(tensor_.dtype));
  return decode(bits, tensor_.dtype);
}

void Array::set(std::initializer_list<int64_t> index, double value) {
  const uint64_t bits = encode(value, tensor_.dtype);
  std::memcpy(address(index), &bits, size_of(tensor_.dtype));
}

}  // namespace foveal::test
