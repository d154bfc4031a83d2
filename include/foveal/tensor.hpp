#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#include "foveal/export.h"

namespace foveal {

enum class DType {
  kFloat32,
  kFloat16,
  kBfloat16,
  kFloat8E4M3,  // the "fn" variant: no infinities, largest value 448
  kFloat8E5M2,
  kBool,
  kUint8,
  kInt32,
  kInt64,
  kInt8,  // only as the type of an engine's cache, as is the next
  kInt4,
};

enum class Device { kCpu, kCuda, kWebGpu };

/// A view of memory that the caller owns. Strides count elements and may be zero or negative.
struct FOVEAL_API Tensor {
  static constexpr int kMaxRank = 8;

  Tensor() = default;
  /// A row-major view. Inputs are never written, so `data` may point to constants.
  Tensor(const void* data, DType dtype, std::span<const int64_t> shape);
  Tensor(const void* data, DType dtype, std::initializer_list<int64_t> shape)
      : Tensor(data, dtype, std::span(shape.begin(), shape.size())) {}

  /// A list of indices or lengths.
  static Tensor of(std::span<const int32_t> values) {
    return {values.data(), DType::kInt32, {std::ssize(values)}};
  }
  static Tensor of(std::span<const int64_t> values) {
    return {values.data(), DType::kInt64, {std::ssize(values)}};
  }

  void* data = nullptr;  // on WebGPU, a WGPUBuffer with the Storage usage
  DType dtype = DType::kFloat32;
  Device device = Device::kCpu;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};
  int64_t buffer_offset = 0;  // on WebGPU, bytes from the start of the buffer
};

}  // namespace foveal
