// The small ops around attention. All may be called from several threads at once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "foveal/error.hpp"
#include "foveal/runtime.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

inline constexpr int64_t kMaskTileQueries = 16;
inline constexpr int64_t kMaskTileKeys = 64;

enum class MaskTile : uint8_t {
  kRemoved = 0,  // skipped
  kMixed = 1,
  kZero = 2,  // computed without reading the mask
};

/// mask [..., Q, K] to uint8 tiles [..., ceil(Q / 16), ceil(K / 64)].
FOVEAL_API void classify_mask(const Tensor& mask, const Tensor& tiles,
                              const Execution& execution = {});

/// The result of attention over some of the keys.
struct AttentionState {
  Tensor out;  // [..., Dv]
  Tensor lse;  // [...], float32
};

/// Attention over the keys of all `states`. `result` may be one of them.
FOVEAL_API void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                             const Execution& execution = {});

/// out = cap * tanh(x / cap), computed in float32. `out` may be `x`.
FOVEAL_API void softcap(const Tensor& x, double cap, const Tensor& out,
                        const Execution& execution = {});

/// H is a multiple of Hk. Sizes are at most 256.
struct DeltaTensors {
  Tensor q, k;             // [B, Hk, T, D]
  Tensor v;                // [B, H, T, Dv]
  Tensor log_decay, beta;  // [B, H, T]
  Tensor state;            // [B, H, D, Dv], float32: read, and then written
  Tensor out;              // [B, H, T, Dv]
};

struct DeltaOptions {
  std::optional<double> scale;  // of q; default: 1 / sqrt(D)
  bool normalize = false;       // first divides q and k by sqrt(their sum of squares + 1e-6)
};

/// For each token in turn: state *= exp(log_decay); state += beta k^T (v - k state); out = q state.
FOVEAL_API void gated_delta_rule(const DeltaTensors& tensors, const DeltaOptions& options = {},
                                 const Execution& execution = {});

}  // namespace foveal
