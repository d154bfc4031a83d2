#include "runtime/text_executor.hpp"

#include <numeric>

namespace foveal::engine {

TextExecutor::TextExecutor(const ModelSpec& model, const Placement& placement,
                           const std::optional<MemoryPlan>& memory, const OnPlaced& on_placed)
    : model_(model), placement_(placement), dry_(!memory), arena_(placement.max_tokens) {
  Placer placer(placement_, memory ? &*memory : nullptr, groups_, on_placed);
  embedding_ = placer.embedding(model.embedding);
  layers_.reserve(model.blocks.size());
  for (const auto& block : model.blocks) layers_.push_back(placer.place(*block));
  final_norm_ = placer.place(model.final_norm);
  footprint_ = placer.footprint;
  for (Array* indices : {&all_ids_, &all_positions_, &all_types_}) {
    *indices = placer.allocate(DType::kInt64, {placement.max_tokens});
  }
  hidden_ = placer.allocate(DType::kFloat32, {placement.max_tokens, model.width()});
  if (!memory) return;
  arena_ = ActivationArena(placer.allocate(DType::kFloat32, {memory->activation_bytes / 4}));
}

MemoryPlan TextExecutor::plan_memory(const ModelSpec& model, const Placement& placement) {
  TextExecutor dry(model, placement, std::nullopt, {});
  dry.run(std::array{EncoderText{{0}}});
  const Footprint& footprint = dry.footprint_;
  if (const int64_t free = placement.backend.capacity().free_bytes; footprint.weight_bytes > free) {
    fail(ErrorCode::kOutOfMemory, "the model needs ", footprint.weight_bytes,
         " bytes of memory, but ", free, " are available");
  }
  return {.activation_bytes = 4 * dry.arena_.peak_floats(),
          .pages = std::vector(footprint.pools.size(),
                               kMaxTexts + ceil_div(placement.max_tokens, kPageSize))};
}

/// Each text begins a page, so that its keys lie as they would if it were alone.
void TextExecutor::pack(std::span<const EncoderText> texts) {
  batch_.clear();
  for (std::vector<int64_t>* indices : {&ids_, &positions_, &types_}) indices->clear();
  for (int64_t next_page = 0; const EncoderText& text : texts) {
    const int64_t length = std::ssize(text.tokens);
    std::vector<PageList>& pools = pages_[batch_.sequences.size()];
    pools.resize(footprint_.pools.size());
    for (PageList& own : pools) {
      own.pages.resize(ceil_div(length, kPageSize));
      std::iota(own.pages.begin(), own.pages.end(), next_page);
    }
    next_page += ceil_div(length, kPageSize);
    batch_.add(text.tokens, 0, pools, length);
    for (int64_t position = 0; position < length; ++position) {
      ids_.push_back(text.tokens[position]);
      positions_.push_back(position);
      types_.push_back(position < length - text.second_tokens ? 0 : 1);
    }
  }
}

std::span<const float> TextExecutor::run(std::span<const EncoderText> texts) {
  pack(texts);
  Forward forward{placement_, arena_, nullptr, dry_, &batch_};
  arena_.clear();
  const BackendHold hold = forward.hold_backend();
  groups_.prepare(forward);
  forward.ids = forward.upload(ids_, all_ids_);
  forward.positions = forward.upload(positions_, all_positions_);
  forward.token_types = forward.upload(types_, all_types_);

  const Tensor residual = arena_.keep(batch_.size(), model_.width());
  forward.embed(*embedding_, model_.embedding_scale, residual);
  for (const Layer& layer : layers_) {
    layer(forward, residual, residual, true);
    arena_.release();
  }
  const Tensor hidden = slice(hidden_, 0, {0, batch_.size()});
  forward.norm_gate_add({residual, &final_norm_}, hidden);
  return dry_ ? std::span<float>() : placement_.backend.read(hidden);
}

}  // namespace foveal::engine
