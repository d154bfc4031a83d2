#pragma once

#include "core/error.hpp"
#include "runtime/batch.hpp"

namespace foveal::engine {

/// What a dry run has in place of memory: a shape, and an address that is never used.
inline Array unbacked(DType dtype, std::initializer_list<int64_t> shape) {
  const auto nowhere = std::make_shared<int64_t>();
  return {{nowhere.get(), dtype, shape}, nowhere};
}

/// Deals out the activations of a forward pass, as float32 [rows, features]. Given no memory, it
/// measures what the same requests would need in a full batch.
class ActivationArena {
 public:
  explicit ActivationArena(int64_t full_rows = Batch::kMaxTokens)
      : memory_(unbacked(DType::kFloat32, {0})), full_rows_(full_rows), measuring_(true) {}
  explicit ActivationArena(Array memory) : memory_(std::move(memory)) {}

  /// Lasts until release(). These lie at the start of the memory.
  Tensor take(int64_t rows, int64_t features) {
    const int64_t floats = grow(taken_, rows, features);
    return view(taken_ - floats, rows, features);
  }
  /// Lasts until clear(). These lie at its end.
  Tensor keep(int64_t rows, int64_t features) {
    grow(kept_, rows, features);
    return view(measuring_ ? 0 : memory_.shape[0] - kept_, rows, features);
  }
  void release() { taken_ = 0; }
  void clear() { taken_ = kept_ = 0; }

  int64_t peak_floats() const { return peak_; }

 private:
  /// Rows are an odd number of cache lines apart, so that a column falls in many cache sets.
  static int64_t stride_of(int64_t features) { return (ceil_div(features, 16) | 1) * 16; }

  int64_t grow(int64_t& side, int64_t rows, int64_t features) {
    const int64_t floats =  // as a GPU's bindings are aligned
        round_up((measuring_ ? full_rows_ : rows) * stride_of(features), 64);
    peak_ = std::max(peak_, taken_ + kept_ + floats);
    require(measuring_ || taken_ + kept_ + floats <= memory_.shape[0], "activations of ", rows,
            " by ", features, " overflow the arena, which has ", memory_.shape[0], " floats");
    side += floats;
    return floats;
  }

  Tensor view(int64_t first, int64_t rows, int64_t features) const {
    Tensor tensor = insert_axis(slice(memory_, 0, {first, first + features}), 0);
    tensor.shape[0] = rows;
    tensor.strides[0] = stride_of(features);
    return tensor;
  }

  Array memory_;
  int64_t full_rows_ = 0;
  bool measuring_ = false;
  int64_t taken_ = 0, kept_ = 0, peak_ = 0;
};

}  // namespace foveal::engine
