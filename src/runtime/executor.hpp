#pragma once

#include "runtime/cache_groups.hpp"
#include "runtime/placed_draft_head.hpp"

namespace foveal::engine {

/// Runs batches over a model. It owns the weights, the activations and the KV cache's memory, and
/// knows nothing of requests or of who holds a page.
class Executor {
 public:
  /// They last until the next batch. Of several ranks, only the first gets all the logits.
  struct Outputs {
    std::span<float> logits;  // [outputs, vocabulary], or the batch's part of that, or its tokens
    std::span<float> hidden;  // [outputs, width], after the final norm
  };

  /// Checks every shape and measures the memory, by the same code, but reads no matrix.
  static Footprint dry_run(const ModelSpec& model, const Placement& placement);

  /// The model must outlive it.
  Executor(const ModelSpec& model, const Placement& placement, const MemoryPlan& memory,
           const OnPlaced& on_placed = {})
      : Executor(model, placement, &memory, on_placed) {}

  const Footprint& footprint() const { return footprint_; }
  Outputs run(const Batch& batch, Profile* profile = nullptr);

  /// All layers' contents of one page, as this backend lays them out, in words of four bytes.
  std::vector<float> export_page(size_t pool, int64_t page);
  void import_page(size_t pool, int64_t page, std::span<const float> contents);

 private:
  Executor(const ModelSpec& model, const Placement& placement, const MemoryPlan* memory,
           const OnPlaced& on_placed);

  /// What each device has for itself.
  struct Side {
    explicit Side(const Placement& placement) : placement(placement) {}

    Placement placement;
    CacheGroups groups;
    ActivationArena arena;
    Array ids, embeddings;
  };

  void place_weights(Placer& placer, Placer* host);
  void allocate(Side& side, Placer& placer, int64_t activation_bytes) const;
  ModelBackend& backend_of(const Array& array) const;
  /// Pools deal their pages out from 0, so all up to `last` will be used.
  void commit_pages(size_t pool, int64_t last);
  void commit_pages(const Batch& batch);

  void prepare(Forward& forward, Side& side);
  Tensor embed(Forward& forward);
  Tensor run_offloaded(Forward& host, Side& side);
  void run_layers(Forward& forward, Range layers, const Tensor& residual);
  Tensor select_outputs(const Forward& forward);
  Outputs finish(Forward& forward, const Tensor& streams);
  Outputs read_outputs(const Forward& forward, const Tensor& normed, const PlacedLinear& head);

  const ModelSpec& model_;
  Side main_;
  std::optional<Side> host_;  // if some of the model is offloaded
  const Placement& placement_ = main_.placement;
  const bool dry_;
  Footprint footprint_;
  std::vector<std::vector<Array>> pool_arrays_;
  std::shared_ptr<PlacedLinear> embedding_, head_;
  std::vector<Layer> layers_;
  Layer collapse_;
  Norm final_norm_;
  std::optional<PlacedDraftHead> draft_head_;
  /// The layers from here on write no cache, so a token that is no output skips them.
  int64_t tail_ = 0;
  bool tail_attends_ = false;

  Batch output_batch_;
  Array output_rows_, hidden_, logits_, tokens_;
  std::vector<int64_t> indices_;
  std::vector<float> hidden_on_host_;
};

}  // namespace foveal::engine
