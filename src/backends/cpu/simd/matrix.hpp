#pragma once

#include <cstdint>

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// Rows that are `stride` values apart.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
