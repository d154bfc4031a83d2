#include "model/model.hpp"

namespace foveal {

Model::Model(const std::filesystem::path& folder, const Config& config,
             std::unique_ptr<ModelBackend> backend)
    : backend_(std::move(backend)) {
  const Architecture build = find_architecture(config);
  if (config.has("quantization_config")) config.refuse("quantized checkpoints are not supported");
  Loader loader(folder, *backend_);
  network_ = build(config, loader);
  for (const auto& block : network_.blocks) block->add_cost(cost_);
}

void Model::allocate(DType cache_type, int64_t pages) {
  for (const auto& block : network_.blocks) block->allocate_cache(*backend_, cache_type, pages);
  const auto per_token = [&](DType dtype, int64_t features) {
    return backend_->allocate(dtype, {Step::kMaxTokens, features});
  };
  const int64_t width = network_.embedding->inputs;
  activations_ = {.residual = per_token(DType::kFloat32, width),
                  .normed = per_token(DType::kFloat32, width),
                  .wide = per_token(DType::kFloat32, cost_.wide_features),
                  .queries = per_token(cache_type, cost_.head_features),
                  .attended = per_token(cache_type, cost_.head_features),
                  .slots = backend_->allocate(DType::kInt64, {Step::kMaxTokens})};
  tokens_ = backend_->allocate(DType::kInt64, {Step::kMaxTokens});
  outputs_ = backend_->allocate(DType::kInt64, {Step::kMaxOutputs});
  logits_ = backend_->allocate(DType::kFloat32, {Step::kMaxOutputs, network_.head->outputs});
}

std::span<float> Model::forward(const Step& step) {
  const auto upload = [&](std::span<const int64_t> values, const Array& array) {
    const Tensor part = array.first(std::ssize(values));
    backend_->write(Tensor::of(values), part);
    return part;
  };
  const Forward forward{*backend_, step, activations_, ++passes_};
  upload(step.slots, activations_.slots);
  backend_->embed(*network_.embedding, upload(step.tokens, tokens_), forward.residual());
  for (const auto& block : network_.blocks) block->run(forward);
  if (step.outputs.empty()) return {};

  const Norm& norm = network_.final_norm;
  const Tensor normed = activations_.normed.first(std::ssize(step.outputs));
  const Tensor logits = logits_.first(std::ssize(step.outputs));
  backend_->rms_norm(forward.residual(), upload(step.outputs, outputs_), norm.gain, norm.epsilon,
                     normed);
  backend_->project(normed, *network_.head, logits, false);
  return backend_->read(logits);
}

}  // namespace foveal
