#pragma once

#include "model/architecture.hpp"

namespace foveal {

/// A network on a backend, with its cache and activations.
class Model {
 public:
  Model(const std::filesystem::path& folder, const Config& config,
        std::unique_ptr<ModelBackend> backend);

  const Network& network() const { return network_; }
  const ModelBackend& backend() const { return *backend_; }
  const Cost& block_cost() const { return cost_; }

  /// Once, before the first step.
  void allocate(DType cache_type, int64_t pages);
  /// Logits [outputs, vocabulary], which last until the next step.
  std::span<float> forward(const Step& step);

 private:
  std::unique_ptr<ModelBackend> backend_;
  Network network_;
  Cost cost_;
  Activations activations_;
  Array tokens_, outputs_, logits_;
  int64_t passes_ = 0;
};

}  // namespace foveal
