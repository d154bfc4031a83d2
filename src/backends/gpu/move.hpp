#pragma once

#include "core/model_backend.hpp"

namespace foveal::gpu {

/// One kernel moves rows [tokens, heads, size] for every op that has no GEMM.
struct Move {
  HeadPart from;
  Tensor to;
  const Tensor* gather = nullptr;
  const Tensor* scatter = nullptr;
  int64_t first_rotation = 0;
  bool independent = false;  // of any such moves just before it, so they may run together
  // As NormGateAdd's.
  NormGateAdd::Activation activation = NormGateAdd::kUngated;
  Tensor gate;
  float factor = 1;
  float kept = 0;
  Bounds bounds;
};

inline Tensor with_heads(const Tensor& rows) {
  return rows.rank == 2 ? insert_axis(rows, 1) : rows;
}

inline Move move_for(const NormGateAdd& how, const Tensor& out) {
  Tensor gate = with_heads(how.gate);
  if (gate.shape[2] == 1) {
    gate.shape[2] = out.shape[out.rank - 1];
    gate.strides[2] = 0;
  }
  return {.from = {with_heads(how.x), how.norm},
          .to = with_heads(out),
          .gather = how.rows,
          .activation = how.activation,
          .gate = gate,
          .factor = how.factor,
          .kept = how.kept,
          .bounds = how.bounds};
}

}  // namespace foveal::gpu
