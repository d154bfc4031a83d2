// Gated DeltaNet: a short convolution, and then the gated delta rule.
//
// Its state is paged like any window. One pool has a snapshot for the end of each page: the state,
// and the last inputs of the convolution. A token sees that of the page before its own, so a prefix
// can be resumed wherever its snapshot is still there. The other pool has the tokens of the page
// that is being filled.
#pragma once

#include "model/block.hpp"
#include "model/layer_group.hpp"

namespace foveal {

class Recurrence final : public LayerGroup {
 public:
  struct Shape {
    int64_t key_heads, heads, key_size, value_size, taps;
    bool tiled;  // as DeltaProblem's

    int64_t keys() const { return key_heads * key_size; }
    int64_t values() const { return heads * value_size; }
    int64_t channels() const { return 2 * keys() + values(); }
  };
  struct Memory {
    Array states, tails;  // of the snapshots
    Array logs, recent;
  };

  explicit Recurrence(const Shape& shape) : whole(shape), shape(shape) {}

  void divide(Rank rank) override;
  void configure(const ModelBackend& backend, const CacheOptions& options,
                 std::vector<Footprint::Pool>& pools) override;
  void allocate(ModelBackend& backend, std::span<const int64_t> pages, int64_t context) override;
  void prepare(const Forward& forward) override;

  const Memory& memory(size_t layer) const { return memory_[layer]; }
  std::span<const DeltaJob> jobs() const { return jobs_; }
  const Tensor& links() const { return step_links_; }

  const Shape whole;
  Shape shape;  // of this rank

 private:
  void link(const Step::Part& part, int64_t position, const DeltaJob& job);

  size_t snapshot_pool_ = 0;
  size_t log_pool_ = 0;
  std::vector<Memory> memory_;
  std::vector<DeltaJob> jobs_;
  std::vector<int32_t> words_;
  Array links_;
  Tensor step_links_;
};

struct GatedDelta final : Block {
  explicit GatedDelta(Recurrence& recurrence)
      : recurrence(recurrence), layer(recurrence.add_layer()) {}

  Reach reach() const override { return Reach::kWritesCache; }
  void constrain() const override { recurrence.constrain(Placer::block_of(*output)); }
  void place(Placer& placer) override;
  int64_t measure(Footprint& footprint) const override;
  void run(Forward& forward) override;

  Recurrence& recurrence;
  size_t layer;
  Norm norm;
  std::shared_ptr<Weights> inputs;  // the channels, the output's gate, beta, and the decay
  Array taps;                       // [taps, channels]
  Array gates;                      // as DeltaProblem's
  Norm head_norm;
  std::shared_ptr<Weights> output;
};

}  // namespace foveal
