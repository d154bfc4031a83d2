// A model is a list of blocks, each of which adds its result to the residual stream.
#pragma once

#include <memory>
#include <vector>

#include "core/dtype.hpp"
#include "model/loader.hpp"
#include "model/step.hpp"

namespace foveal {

/// What one token asks of a block.
struct Cost {
  int64_t weight_bytes = 0;
  int64_t weight_operations = 0;
  int64_t key_operations = 0;  // for each key that it sees
  int64_t cache_elements = 0;
  int64_t wide_features = 0;  // of scratch
  int64_t head_features = 0;

  void add(const Weights& weights) {
    const int64_t count =
        weights.inputs * weights.outputs * (weights.fusion == Fusion::kStacked ? 1 : 2);
    weight_bytes += count * size_of(weights.dtype);
    weight_operations += 2 * count;
    wide_features = std::max(wide_features, weights.outputs);
  }
};

/// Activations that all blocks share, each with room for a whole step.
struct Activations {
  Array residual;  // [tokens, width]
  Array normed;    // [tokens, width]
  Array wide;      // [tokens, wide features]
  Array queries;   // [tokens, head features], in the cache's type
  Array attended;
  Array slots;  // [tokens]
};

/// One forward pass.
struct Forward {
  ModelBackend& backend;
  const Step& step;
  const Activations& activations;
  int64_t serial;  // differs from pass to pass

  Tensor residual() const { return activations.residual.first(step.size()); }

  Tensor normed(const Norm& norm) const {
    const Tensor out = activations.normed.first(step.size());
    backend.rms_norm(residual(), {}, norm.gain, norm.epsilon, out);
    return out;
  }

  Tensor project(const Tensor& x, const Weights& weights) const {
    const Tensor out = view(activations.wide, {step.size(), weights.outputs});
    backend.project(x, weights, out, false);
    return out;
  }

  /// Every block ends here, so this is where a model that is split across devices would reduce.
  void add_to_residual(const Tensor& x, const Weights& weights) const {
    backend.project(x, weights, residual(), true);
  }

  static Tensor view(const Tensor& memory, std::initializer_list<int64_t> shape) {
    Tensor tensor(memory.data, memory.dtype, shape);
    tensor.device = memory.device;
    return tensor;
  }
};

class Block {
 public:
  virtual ~Block() = default;

  virtual void add_cost(Cost& cost) const = 0;
  virtual void allocate_cache(ModelBackend& /*backend*/, DType /*dtype*/, int64_t /*pages*/) {}
  virtual void run(const Forward& forward) = 0;
};

}  // namespace foveal
