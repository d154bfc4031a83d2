// Reading and writing single elements of any type.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>
#include <cmath>

#include "backends/cuda/kernels.hpp"
#include "backends/cuda/ptx.cuh"

namespace foveal::cuda {

template <class T>
FOVEAL_DEVICE T& as(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

FOVEAL_DEVICE float read(DType dtype, std::byte* address) {
  switch (dtype) {
    case DType::kFloat32: return as<float>(address);
    case DType::kFloat16: return __half2float(as<__half>(address));
    case DType::kBfloat16: return __bfloat162float(as<__nv_bfloat16>(address));
    case DType::kFloat8E4M3: return static_cast<float>(as<__nv_fp8_e4m3>(address));
    default: return static_cast<float>(as<__nv_fp8_e5m2>(address));
  }
}

/// Rounds to nearest even. Float8 saturates.
FOVEAL_DEVICE void write(DType dtype, std::byte* address, float value) {
  switch (dtype) {
    case DType::kFloat32: as<float>(address) = value; break;
    case DType::kFloat16: as<__half>(address) = __float2half_rn(value); break;
    case DType::kBfloat16: as<__nv_bfloat16>(address) = __float2bfloat16_rn(value); break;
    case DType::kFloat8E4M3: as<__nv_fp8_e4m3>(address) = __nv_fp8_e4m3(value); break;
    default: as<__nv_fp8_e5m2>(address) = __nv_fp8_e5m2(value);
  }
}

/// What an element of a mask adds to its score: minus infinity removes the key.
FOVEAL_DEVICE float mask_bias(DType dtype, std::byte* address) {
  if (dtype == DType::kBool) return as<uint8_t>(address) == 0 ? -INFINITY : 0;
  float value = 0;
  float lowest = -FLT_MAX;
  if (dtype == DType::kFloat32) {
    value = as<float>(address);
  } else {
    const bool half = dtype == DType::kFloat16;
    value = half ? __half2float(as<__half>(address)) : __bfloat162float(as<__nv_bfloat16>(address));
    lowest = half ? -65504.0F : -0x1.fep127F;
  }
  return value <= lowest ? -INFINITY : value;
}

FOVEAL_DEVICE std::byte* row_of(const View& view, int64_t batch, int64_t head, int64_t token) {
  return view.data + batch * view.strides[0] + head * view.strides[1] + token * view.strides[2];
}

FOVEAL_DEVICE float read(const View& view, std::byte* row, int feature) {
  return read(view.dtype, row + feature * view.strides[3]);
}

/// For the `index`th (in row-major order) of the indices into the first `axes` axes.
FOVEAL_DEVICE std::byte* address_of(const Strided& tensor, int axes, int64_t index) {
  std::byte* address = tensor.data;
  for (int axis = axes - 1; axis > 0; --axis) {
    address += index % tensor.shape[axis] * tensor.strides[axis];
    index /= tensor.shape[axis];
  }
  return axes > 0 ? address + index * tensor.strides[0] : address;
}

FOVEAL_DEVICE float exponential(float x) { return power_of_two(x * 1.44269504F); }

// As MaskTile.
inline constexpr uint8_t kTileRemoved = 0;
inline constexpr uint8_t kTileMixed = 1;
inline constexpr uint8_t kTileZero = 2;

}  // namespace foveal::cuda
