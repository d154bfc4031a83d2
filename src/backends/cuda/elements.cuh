// Reading and writing single elements of any type.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "backends/cuda/kernels.hpp"
#include "backends/cuda/ptx.cuh"

namespace foveal::cuda {

template <class T>
FOVEAL_DEVICE T& as(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

FOVEAL_DEVICE float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

FOVEAL_DEVICE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

/// The low byte. Its bits move to their places in a float32, and a product mends the exponent.
FOVEAL_DEVICE float from_float8(uint32_t byte, bool e4m3) {
  const uint32_t size = byte & 0x7f;
  const uint32_t special = size >= (e4m3 ? 0x7f : 0x7c) ? 0x7f800000 : 0;
  return from_bits((byte & 0x80) << 24 | size << (e4m3 ? 20 : 21) | special) *
         (e4m3 ? 0x1p120F : 0x1p112F);
}

/// Two 16-bit elements, rounded to nearest even.
template <class Element>
FOVEAL_DEVICE uint32_t pack(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<Element, __half>) {
    const __half2_raw rounded = __floats2half2_rn(first, second);
    memcpy(&word, &rounded, sizeof(word));
  } else {
    const __nv_bfloat162_raw rounded = __floats2bfloat162_rn(first, second);
    memcpy(&word, &rounded, sizeof(word));
  }
  return word;
}

/// `to` is aligned to 16 bytes.
template <class Element>
FOVEAL_DEVICE void store_eight(const float* from, Element* to) {
  if constexpr (std::is_same_v<Element, float>) {
    reinterpret_cast<float4*>(to)[0] = {from[0], from[1], from[2], from[3]};
    reinterpret_cast<float4*>(to)[1] = {from[4], from[5], from[6], from[7]};
  } else {
    *reinterpret_cast<uint4*>(to) = {
        pack<Element>(from[0], from[1]), pack<Element>(from[2], from[3]),
        pack<Element>(from[4], from[5]), pack<Element>(from[6], from[7])};
  }
}

FOVEAL_DEVICE float read(DType dtype, std::byte* address) {
  switch (dtype) {
    case DType::kFloat32: return as<float>(address);
    case DType::kFloat16: return __half2float(as<__half>(address));
    case DType::kBfloat16: return __bfloat162float(as<__nv_bfloat16>(address));
    default: return from_float8(as<uint8_t>(address), dtype == DType::kFloat8E4M3);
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

/// Of an int8 row of the KV cache. See core/cache_rows.hpp.
FOVEAL_DEVICE float* scale_of(const View& view, std::byte* row, int feature) {
  return &as<float>(row + (view.size + 15) / 16 * 16) + feature / 32;
}

FOVEAL_DEVICE float read(const View& view, std::byte* row, int feature) {
  if (view.dtype == DType::kInt8)
    return static_cast<float>(as<int8_t>(row + feature)) * *scale_of(view, row, feature);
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

/// Rotated, a feature is itself times the cosine of its pair, plus sign * partner * sine.
struct Pairing {
  FOVEAL_DEVICE Pairing(int feature, int size, bool interleaved) {
    const bool second = interleaved ? feature % 2 == 1 : feature >= size / 2;
    const int distance = interleaved ? 1 : size / 2;
    pair = interleaved ? feature / 2 : feature - (second ? distance : 0);
    partner = feature + (second ? -distance : distance);
    sign = second ? 1 : -1;
  }

  int pair, partner;
  float sign;
};

FOVEAL_DEVICE float dot(float4 a, float4 b) {
  return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

FOVEAL_DEVICE float exponential(float x) { return power_of_two(x * 1.44269504F); }

FOVEAL_DEVICE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
/// (1 + tanh(u)) / 2 is sigmoid(2 u)
FOVEAL_DEVICE float gelu(float x) { return x * sigmoid(x * (0.0713548163F * x * x + 1.59576912F)); }

// As MaskTile.
inline constexpr uint8_t kTileRemoved = 0;
inline constexpr uint8_t kTileMixed = 1;
inline constexpr uint8_t kTileZero = 2;

}  // namespace foveal::cuda
