#pragma once

#include "core/model_backend.hpp"

namespace foveal::gpu {

/// What becomes of a GEMM's sums. A gate's first projection is stored activated, and its second
/// multiplies it. gemm.wgsl repeats the numbers.
enum class Epilogue {
  kStore,
  kAdd,
  kSilu,
  kGelu,
  kExactGelu,
  kClampedSilu,
  kMultiply,
  kMultiplyClamped
};

inline Epilogue epilogue_of(Gate::Kind gate, size_t part, bool add) {
  using enum Epilogue;
  if (gate == Gate::kNone) return add ? kAdd : kStore;
  if (part > 0) return gate == Gate::kClampedSilu ? kMultiplyClamped : kMultiply;
  if (gate == Gate::kExactGelu) return kExactGelu;
  return gate == Gate::kSilu ? kSilu : gate == Gate::kGelu ? kGelu : kClampedSilu;
}

}  // namespace foveal::gpu
