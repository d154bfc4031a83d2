#pragma once

#include "model/architecture.hpp"

namespace foveal {

/// A network on a backend, with its cache and activations.
class Model {
 public:
  /// With no `cache_type`, it is float32 or float16 for weights of those, and otherwise bfloat16.
  Model(const Checkpoint& checkpoint, ModelBackend& backend, const LoadOptions& loading,
        std::optional<DType> cache_type, Ring ring, bool deterministic);

  const Footprint& footprint() const { return footprint_; }
  int64_t vocabulary() const { return vocabulary_; }
  int64_t trained_context() const { return network_.context; }
  Format weight_format() const { return weight_format_; }
  DType cache_type() const { return cache_type_; }

  /// Once, before the first step. `pages` has the size of each of the footprint's pools.
  void allocate(std::span<const int64_t> pages, int64_t context);
  /// Logits [outputs, vocabulary], which last until the next step. Only the first rank gets all.
  std::span<float> forward(const Step& step, Profile* profile = nullptr);

 private:
  /// Gives the bytes that it took.
  int64_t place_weights(Loader& loader);
  void prepare(Forward& forward);
  Tensor run(Forward& forward);
  void run_tail(Forward& forward, const Tensor& logits);

  ModelBackend& backend_;
  Network network_;
  Footprint footprint_;
  int64_t vocabulary_;
  Format weight_format_;
  DType cache_type_;
  int64_t token_floats_ = 0;
  /// The blocks from here on write no cache, so a token whose logits are not wanted skips them.
  size_t tail_ = 0;
  bool tail_attends_ = false;
  Step tail_step_;
  Array activations_, tokens_, outputs_, logits_;
};

}  // namespace foveal
