// Multi-head latent attention. The cache holds one compressed vector and one rotary key per token.
//
// Absorbed, each head's query is carried into the latent space and attends to the cache as it is.
// Expanded, the keys and values of a few heads at a time are made from it, and attended as usual:
// that costs more for each key, but less for each pair of a query and a key.
#pragma once

#include "model/block.hpp"
#include "model/geometry.hpp"

namespace foveal {

class LatentGeometry final : public Geometry {
 public:
  /// A part of the step that is expanded.
  struct Expansion {
    Range tokens;
    Tensor slots;  // of all its keys
    Plan plan;
  };

  /// `expanded` has the heads of one layer.
  LatentGeometry(Settings settings, const Heads& expanded);

  void divide(Rank rank) override;
  void allocate(ModelBackend& backend, std::span<const int64_t> pages, int64_t context) override;
  void prepare(const Forward& forward) override;

  /// The step's first tokens are absorbed, and the rest expanded.
  int64_t absorbed_tokens() const { return absorbed_tokens_; }
  std::span<const Expansion> expansions() const { return expansions_; }
  /// For the heads that are expanded together. Position p has slot p.
  const Cache& expanded() const { return expanded_; }
  Tensor expanded_slots(Range positions) const { return slice(counting_, 0, positions); }

 private:
  int64_t prompt_key_operations() const override;
  bool expands(Range positions) const;
  void plan_expansion(const Forward& forward, const Step::Part& part, int64_t first_slot);

  int64_t absorbed_tokens_ = 0;
  std::vector<Expansion> expansions_;
  Cache expanded_;
  Array counting_, latent_slots_;
  std::vector<int64_t> indices_;
};

struct LatentAttention final : Block {
  explicit LatentAttention(LatentGeometry& geometry)
      : geometry(geometry), layer(geometry.add_layer()) {}

  Reach reach() const override { return Reach::kWritesCache; }
  void constrain() const override { geometry.constrain(Placer::block_of(*output)); }
  void place(Placer& placer) override;
  int64_t measure(Footprint& footprint) const override;
  void run(Forward& forward) override;

  LatentGeometry& geometry;
  size_t layer;
  Norm norm;
  std::shared_ptr<Weights> query_and_latent;
  Norm query_norm;
  std::shared_ptr<Weights> query_up;  // null unless the queries are of low rank
  Norm latent_norm;
  WeightsList key_up, key_down, value_up;  // for each head; key_down is key_up transposed
  std::shared_ptr<Weights> output;

 private:
  struct Queries {
    Tensor plain, rotary;  // [tokens, heads, size]
  };

  void absorb(Forward& forward, const Queries& queries, const Tensor& out) const;
  void expand(Forward& forward, const Queries& queries, const Tensor& out) const;
};

}  // namespace foveal
