#pragma once

#include "model/vision/spec.hpp"
#include "runtime/cache_groups.hpp"
#include "runtime/image.hpp"

namespace foveal::engine {

/// Runs one image at a time through a vision tower, in pieces short enough to go between the steps
/// of a language model. A piece takes a chunk of the patches through one stage: either the storing
/// of a layer's keys, or all that lies between two of those. Each stage is loaded as it is first
/// reached.
class VisionExecutor {
 public:
  static constexpr int64_t kMaxPatches = int64_t{1} << 17;

  /// Checks every shape and measures the memory. The spec must outlive it.
  VisionExecutor(const VisionSpec& spec, const Placement& placement, OnPlaced on_placed);

  bool is_loaded() const { return stages_.size() == stage_blocks_.size(); }
  /// Drops any that is unfinished. Its size must suit the spec.
  void begin(std::shared_ptr<const Image> image);
  /// Does one piece. After the last it gives the embeddings, [tokens, output width]. If it throws,
  /// the image must be begun again.
  std::optional<std::vector<float>> advance();

 private:
  struct Chunk {
    Array residual, embeddings;
  };
  struct Dry {};

  VisionExecutor(const VisionSpec& spec, const Placement& placement, Dry);

  void load_stage();
  void run(const std::vector<Layer>& stage, Range patches, const Chunk& chunk);
  Grid place_of(int64_t patch) const;
  Layer place_patch_embedding();
  Tensor upload_inputs(const Forward& forward, Range patches, const Tensor& residual);
  void resize(int64_t patches);

  const VisionSpec& spec_;
  const int64_t merged_ = spec_.merge * spec_.merge;  // patches of a token
  const Placement placement_;
  std::optional<MemoryPlan> memory_;
  CacheGroups groups_;
  Placer placer_;
  std::vector<Range> stage_blocks_;
  std::vector<std::vector<Layer>> stages_;
  ActivationArena arena_;
  Array pixels_;
  int64_t patch_operations_ = 0, key_operations_ = 0;  // of one stage, on average

  std::shared_ptr<const Image> image_;
  Grid grid_;
  int64_t chunk_size_ = 0;
  std::vector<Chunk> chunks_;
  std::vector<PageList> pages_{1};
  int64_t pieces_done_ = 0;
  Batch batch_;
  std::vector<float> staged_pixels_, staged_positions_;
};

}  // namespace foveal::engine
