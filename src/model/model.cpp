#include "model/model.hpp"

#include "core/scope_exit.hpp"
#include "foveal/ops.hpp"

namespace foveal {
namespace {

void run_blocks(std::span<const std::unique_ptr<Block>> blocks, Forward& forward) {
  for (const auto& block : blocks) {
    block->run(forward);
    forward.start_block();
  }
}

}  // namespace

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

  const int64_t width = Forward::row_floats(network_.embedding->inputs);
  int64_t lasting = 2 * width;  // the residual, and that of the tail
  token_floats_ = lasting + width;
  for (size_t done = 0; const auto& block : network_.blocks) {
    const int64_t before = footprint_.layer_operations;
    lasting += block->lasting_floats();
    token_floats_ = std::max(token_floats_, lasting + block->measure(footprint_));
    ++done;
    if (block->reach() == Block::Reach::kWritesCache) {
      tail_ = done;
      footprint_.tail_operations = 0;
    } else {
      footprint_.tail_operations += footprint_.layer_operations - before;
    }
    tail_attends_ |= block->reach() == Block::Reach::kReadsCache;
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
  prepare(forward);
  const std::span<float> logits = backend_.read(run(forward));
  if (network_.logit_cap != 0 && !logits.empty() && backend_.rank().leads()) {
    const Tensor on_host(logits.data(), DType::kFloat32, {std::ssize(logits)});
    softcap(on_host, network_.logit_cap, on_host);
  }
  return logits;
}

void Model::prepare(Forward& forward) {
  forward.timed("plan", [&] {
    for (const auto& group : network_.groups) group->prepare(forward);
  });
}

Tensor Model::run(Forward& forward) {
  const Step& step = forward.step;
  forward.tokens = upload(backend_, step.tokens, tokens_);
  forward.embed(*network_.embedding, network_.embedding_scale, forward.residual);
  run_blocks(std::span(network_.blocks).first(tail_), forward);
  const Tensor logits = slice(logits_, 0, {0, std::ssize(step.outputs)});
  if (std::ssize(step.outputs) == step.size()) {
    run_tail(forward, logits);
  } else if (!step.outputs.empty()) {
    if (tail_attends_) {  // it plans anew, into memory that the queued ops still read
      backend_.read(slice(logits, 0, {}));
      backend_.end_step();
      backend_.begin_step();
    }
    tail_step_.keep_outputs_of(step);
    const Tensor rows = upload(backend_, step.outputs, outputs_);
    Forward narrowed(forward, tail_step_, rows);
    if (tail_attends_) prepare(narrowed);
    run_tail(narrowed, logits);
  }
  return logits;
}

void Model::run_tail(Forward& forward, const Tensor& logits) {
  run_blocks(std::span(network_.blocks).subspan(tail_), forward);
  forward.project_into("logits", forward.normalize(forward.residual, network_.final_norm), {},
                       *network_.head, slice(logits, 1, backend_.rank().part_of(vocabulary_)));
  forward.gather_from_ranks(logits);
}

}  // namespace foveal
