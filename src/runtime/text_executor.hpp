#pragma once

#include "foveal/encoder.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {

/// Runs whole texts through a model, packed with no padding. Nothing outlasts a layer's attention,
/// so its layers share one KV cache.
class TextExecutor {
 public:
  static constexpr int64_t kMaxTexts = 128;

  /// The model must outlive it.
  TextExecutor(const ModelSpec& model, const Placement& placement, const OnPlaced& on_placed)
      : TextExecutor(model, placement, plan_memory(model, placement), on_placed) {}

  int64_t weight_bytes() const { return footprint_.weight_bytes; }
  /// Gives the hidden states [tokens, width], which last until the next call.
  std::span<const float> run(std::span<const EncoderText> texts);

 private:
  /// With no memory it is a dry run.
  TextExecutor(const ModelSpec& model, const Placement& placement,
               const std::optional<MemoryPlan>& memory, const OnPlaced& on_placed);

  static MemoryPlan plan_memory(const ModelSpec& model, const Placement& placement);
  void pack(std::span<const EncoderText> texts);

  const ModelSpec& model_;
  const Placement placement_;
  const bool dry_;
  Footprint footprint_;
  CacheGroups groups_;
  std::shared_ptr<PlacedLinear> embedding_;
  std::vector<Layer> layers_;
  Norm final_norm_;

  ActivationArena arena_;
  Batch batch_;
  std::vector<std::vector<PageList>> pages_{kMaxTexts};
  std::vector<int64_t> ids_, positions_, types_;
  Array all_ids_, all_positions_, all_types_, hidden_;
};

}  // namespace foveal::engine
