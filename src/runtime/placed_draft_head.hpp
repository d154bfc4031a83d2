#pragma once

#include "runtime/placer.hpp"

namespace foveal::engine {

/// A model's DraftHead on its backend.
class PlacedDraftHead {
 public:
  /// Only its memory is counted: a step of the model does not read it.
  PlacedDraftHead(const ModelSpec& model, const DraftHead& spec, Placer& placer,
                  Placer::Placed embedding, Placer::Placed head);

  /// Fills its KV cache for a batch of the model's, from the model's last residuals.
  void store(Forward& forward, const Tensor& residual, const Norm& final_norm);
  /// For a batch of its own. Leaves the next hidden states in `hidden`, and gives what the output
  /// head takes.
  Tensor run(Forward& forward, const Tensor& hidden);

  const Placer::Placed& head() const { return head_; }

 private:
  Tensor first_residual(Forward& forward, const Tensor* rows);

  const ModelSpec& model_;
  Placer::Placed embedding_, head_, input_, output_;
  Norm embedding_norm_, hidden_norm_, final_norm_;
  std::vector<Layer> layers_;
  Array states_;  // the hidden state before each sequence, and then after each token
  Array rows_;
  std::vector<int64_t> indices_;
};

}  // namespace foveal::engine
