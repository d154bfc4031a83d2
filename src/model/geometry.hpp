#pragma once

#include "model/layer_group.hpp"
#include "model/rotary.hpp"

namespace foveal {

/// Attention layers with the same heads, window and positions.
class Geometry : public LayerGroup {
 public:
  struct Settings {
    CacheShape shape;
    RotaryScheme rotary;
    double scale = 1;
    float softcap = 0;
    int64_t window = kMaxPosition;  // keys that a token sees, with its own
  };

  explicit Geometry(Settings settings) : settings_(std::move(settings)) {}

  const Heads& heads() const { return settings_.shape.heads; }

  void divide(Rank rank) override { keep_heads(rank, heads().value_size); }
  void configure(const ModelBackend& backend, const CacheOptions& options,
                 std::vector<Footprint::Pool>& pools) override;
  void allocate(ModelBackend& backend, std::span<const int64_t> pages, int64_t context) override;
  void prepare(const Forward& forward) override;

  const Cache& cache(size_t layer) const { return caches_[layer]; }
  const Plan& plan() const { return plan_; }
  const Tensor& slots() const { return step_slots_; }
  /// `rotations` is the step's table, or a part of it.
  HeadPart rotated(const Tensor& x, const Norm* norm = nullptr,
                   const Tensor* rotations = nullptr) const {
    return {x, norm, rotations ? rotations : &rotations_, settings_.rotary.interleaved};
  }
  const Tensor& rotations() const { return rotations_; }

 protected:
  /// For each key of one layer.
  virtual int64_t prompt_key_operations() const { return key_operations(heads()); }
  static int64_t key_operations(const Heads& heads) {
    return 2 * heads.query_heads * (heads.head_size + heads.rope_size + heads.value_size);
  }

  /// Each head gives the output projection `size` inputs.
  void keep_heads(Rank rank, int64_t size);
  void place_tokens(const Forward& forward);
  /// For the first `count` parts of the step.
  void plan_parts(const Forward& forward, size_t count);
  /// Empties a plan, and keeps its memory.
  void start_plan(Plan& plan, const Heads& heads, size_t passes) const;

  Settings settings_;
  CacheOptions options_;
  size_t pool_ = 0;

 private:
  int64_t recent_keys() const;
  bool keeps_tokens() const { return options_.ring.keep > 0; }
  int64_t place_in_ring(int64_t position) const {
    return std::min(position, options_.ring.size - 1);
  }

  std::vector<Cache> caches_;
  Plan plan_;
  Array rotations_;  // of each token and then, with kept tokens, of its place in the ring
  Array slots_;
  Tensor step_slots_;
  std::vector<float> table_;
  std::vector<int64_t> indices_;
};

/// Chunks of keys are of one size for any number of queries, which keeps the bits the same.
inline constexpr Schedule kCacheSchedule{.chunk_size = 8 * kPageSize};

}  // namespace foveal
