// Hyper-connections: the residual is several streams. A block reads a blend of them, and its output
// is added to each with a weight. With no block inside, these only collapse the streams.
#pragma once

#include "model/builder.hpp"

namespace foveal::engine {

struct StreamsBlock : Block {
  explicit StreamsBlock(std::unique_ptr<const Block> inner) : inner(std::move(inner)) {}

  Reach reach() const final { return inner ? inner->reach() : Reach::kOwnToken; }
  Ties ties() const final { return inner ? inner->ties() : Ties{}; }
  bool is_sharded() const final { return false; }

  std::unique_ptr<const Block> inner;
};

/// DeepSeek's (mHC), which also mixes the streams by a doubly stochastic matrix.
struct ManifoldConnection final : StreamsBlock {
  /// Its tensors are `prefix` and then fn, base and scale.
  ManifoldConnection(Builder& builder, const std::string& prefix,
                     std::unique_ptr<const Block> block);

  Layer place(Placer& placer) const override;

  int64_t streams, iterations;
  float epsilon;
  Linear logits;
  std::vector<float> affine;  // as StreamBalance's
};

/// Qwen's, which reads each feature of each stream through a gate.
struct GatedResidual final : StreamsBlock {
  GatedResidual(Builder& builder, const std::string& prefix, std::unique_ptr<const Block> block);

  Layer place(Placer& placer) const override;

  std::vector<NormSpec> norms;
  Linear down, up;  // of the gates; the first also gives the logits of the weights for writing
};

/// One of all the streams, as one for each.
std::vector<NormSpec> stream_norms(Builder& builder, const std::string& name);
/// x and the result are [tokens, streams * width].
Tensor normalize_streams(const Forward& forward, const Tensor& x, std::span<const Norm> norms);
std::vector<Norm> place_norms(Placer& placer, std::span<const NormSpec> norms);

}  // namespace foveal::engine
