#pragma once

#include "model/readout.hpp"

namespace foveal::engine {

/// Runs a ReadoutSpec. That is one row for each text, so it stays on the CPU.
class Readout {
 public:
  explicit Readout(const ReadoutSpec& spec);

  /// Adds a text, from its hidden states [tokens, width].
  void pool(std::span<const float> hidden, int64_t width, int64_t prompt_tokens);
  /// Appends the vectors of the texts that were added since the last call.
  void finish(std::vector<float>& out);

 private:
  struct Step {
    std::unique_ptr<Weights> weights;
    ReadoutSpec::Step::Activation activation;
    Norm norm;
  };

  std::unique_ptr<ModelBackend> backend_;
  std::vector<ReadoutSpec::Pooling> poolings_;
  bool pools_prompt_;
  std::vector<Step> steps_;
  std::vector<float> pooled_;
  int64_t texts_ = 0;
};

}  // namespace foveal::engine
