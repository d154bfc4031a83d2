#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal {

// Storage types: only kernels give these bits a meaning.
struct Float16 {
  uint16_t bits;
};
struct Bfloat16 {
  uint16_t bits;
};
struct Float8E4M3 {
  uint8_t bits;
};
struct Float8E5M2 {
  uint8_t bits;
};

// As NumPy and PyTorch have them, in the order of the enumerators.
inline constexpr std::string_view kDTypeNames[] = {
    "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool",
    "uint8",   "int32",   "int64",    "int8",          "int4"};
inline constexpr std::string_view kDeviceNames[] = {"cpu", "cuda", "webgpu"};

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64: return 8;
    case DType::kFloat32:
    case DType::kInt32: return 4;
    case DType::kFloat16:
    case DType::kBfloat16: return 2;
    default: return 1;
  }
}

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2;
}

constexpr bool is_quantized(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kInt4; }

/// Calls `visit` with a value of the storage type of a floating-point dtype.
template <class Visitor>
decltype(auto) with_storage(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kFloat16: return visit(Float16{});
    case DType::kBfloat16: return visit(Bfloat16{});
    case DType::kFloat8E4M3: return visit(Float8E4M3{});
    case DType::kFloat8E5M2: return visit(Float8E5M2{});
    default: return visit(float{});
  }
}

FOVEAL_INTERNAL std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace foveal
