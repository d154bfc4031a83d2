#include "model/model.hpp"

#include "core/scope_exit.hpp"
#include "foveal/ops.hpp"

namespace foveal {

Model::Model(const Checkpoint& checkpoint, ModelBackend& backend, const LoadOptions& loading,
             std::optional<DType> cache_type, Ring ring, bool deterministic)
    : backend_(backend) {
  Loader loader(checkpoint, backend, loading);
  network_ = find_architecture(checkpoint.config)(checkpoint.config, loader);
  vocabulary_ = network_.head->outputs;
  footprint_.weight_bytes = place_weights(loader);
  weight_format_ = loader.commonest_format();
  cache_type_ = cache_type.value_or(network_.head->format == Format::kFloat32 ? DType::kFloat32
                                    : weight_format_ == Format::kFloat16      ? DType::kFloat16
                                                                              : DType::kBfloat16);
  for (const auto& group : network_.groups) {
    group->configure(backend, {cache_type_, ring, deterministic}, footprint_.pools);
  }

  int64_t lasting = Forward::row_floats(network_.embedding->inputs);
  for (const auto& block : network_.blocks) {
    lasting += block->lasting_floats();
    token_floats_ = std::max(token_floats_, lasting + block->measure(footprint_));
  }
  footprint_.parameters = loader.parameters();
  footprint_.dense_bytes += network_.head->bytes;
  footprint_.working_bytes =
      4 * (Step::kMaxTokens * token_floats_ + Step::kMaxOutputs * vocabulary());
}

int64_t Model::place_weights(Loader& loader) {
  Placer placer(loader);
  for (const auto& block : network_.blocks) block->constrain();
  for (const auto& group : network_.groups) group->divide(placer.rank);
  const bool tied = network_.head == network_.embedding;
  placer.vocabulary(network_.embedding);
  for (const auto& block : network_.blocks) block->place(placer);
  if (tied) {
    network_.head = network_.embedding;
  } else {
    placer.vocabulary(network_.head);
  }
  return placer.bytes();
}

void Model::allocate(std::span<const int64_t> pages, int64_t context) {
  activations_ = backend_.allocate(DType::kFloat32, {Step::kMaxTokens * token_floats_});
  tokens_ = backend_.allocate(DType::kInt64, {Step::kMaxTokens});
  outputs_ = backend_.allocate(DType::kInt64, {Step::kMaxOutputs});
  logits_ = backend_.allocate(DType::kFloat32, {Step::kMaxOutputs, vocabulary()});
  for (const auto& group : network_.groups) group->allocate(backend_, pages, context);
}

std::span<float> Model::forward(const Step& step, Profile* profile) {
  Forward forward(backend_, step, activations_, network_.embedding->inputs, profile);
  backend_.begin_step();
  const ScopeExit ending([&] { backend_.end_step(); });
  forward.timed("plan", [&] {
    for (const auto& group : network_.groups) group->prepare(forward);
  });
  const std::span<float> logits = backend_.read(run(forward));
  if (network_.logit_cap != 0 && !logits.empty() && backend_.rank().leads()) {
    const Tensor on_host(logits.data(), DType::kFloat32, {std::ssize(logits)});
    softcap(on_host, network_.logit_cap, on_host);
  }
  return logits;
}

Tensor Model::run(Forward& forward) {
  const Step& step = forward.step;
  forward.tokens = upload(backend_, step.tokens, tokens_);
  forward.embed(*network_.embedding, network_.embedding_scale, forward.residual);
  for (const auto& block : network_.blocks) {
    block->run(forward);
    forward.start_block();
  }
  const Tensor logits = slice(logits_, 0, {0, std::ssize(step.outputs)});
  if (step.outputs.empty()) return logits;

  const Tensor normed = forward.take(logits.shape[0], network_.head->inputs);
  const Tensor rows = upload(backend_, step.outputs, outputs_);
  forward.blend({forward.residual, &network_.final_norm, &rows}, normed);
  forward.project_into("logits", normed, {}, *network_.head,
                       slice(logits, 1, backend_.rank().part_of(vocabulary_)));
  forward.gather_from_ranks(logits);
  return logits;
}

}  // namespace foveal
