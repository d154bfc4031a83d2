#pragma once

#include <optional>

#include "model/block.hpp"

namespace foveal {

/// Layers with the same heads and positions share one of these, and so plan once per step.
class Geometry {
 public:
  struct Prepared {
    AttentionPlan plan;
    Tensor rotations;
    int64_t serial;
  };

  Geometry(const Heads& heads, std::vector<double> frequencies)
      : heads_(heads), frequencies_(std::move(frequencies)) {}

  const Heads& heads() const { return heads_; }
  const Prepared& prepare(const Forward& forward);

 private:
  Heads heads_;
  std::vector<double> frequencies_;
  Array rotations_;
  std::optional<Prepared> prepared_;
};

struct SelfAttention final : Block {
  std::shared_ptr<Geometry> geometry;
  Norm norm;
  std::shared_ptr<Weights> query_key_value;
  std::shared_ptr<Weights> output;
  Array keys;  // [pages, KV heads, page size, head size]
  Array values;

  void add_cost(Cost& cost) const override;
  void allocate_cache(ModelBackend& backend, DType dtype, int64_t pages) override;
  void run(const Forward& forward) override;
};

}  // namespace foveal
