#pragma once

#include "model/spec.hpp"
#include "runtime/footprint.hpp"
#include "runtime/forward.hpp"
#include "runtime/sharding.hpp"

namespace foveal::engine {

struct CacheGroups;

/// Moves this rank's shard of a model to its backend, and counts what that takes. With no memory
/// plan it is a dry run, which only counts.
class Placer {
  struct Totals {
    Footprint footprint;
    std::vector<std::vector<Array>> pool_arrays;
  };
  std::shared_ptr<Totals> totals_ = std::make_shared<Totals>();

 public:
  using Placed = std::shared_ptr<PlacedLinear>;
  enum class Use { kEachToken, kSometimes, kExpert };
  /// Of the outputs of one projection.
  struct Cut {
    size_t part;
    Range outputs;
  };

  Placer(const Placement& placement, const MemoryPlan* memory, CacheGroups& groups,
         OnPlaced on_placed)
      : placement(placement), memory(memory), groups(groups), on_placed_(std::move(on_placed)) {}
  /// For what `device` offloads. The two keep one count, and have the same pools.
  Placer(const Placer& device, const Placement& placement, CacheGroups& groups)
      : totals_(device.totals_),
        placement(placement),
        memory(device.memory),
        groups(groups),
        on_placed_(device.on_placed_),
        is_host_(true) {}

  /// Wrapped in the all-reduce that tensor parallelism needs, and then in its output norm.
  Layer place(const Block& block);
  Norm place(const NormSpec& norm);
  /// With no values, it gives no array.
  Array place(std::span<const float> values, std::initializer_list<int64_t> shape);

  Placed replicated(const Linear& linear, Use use = Use::kEachToken);
  /// Of an expert or a head, which the backend multiplies with nothing around it.
  std::shared_ptr<Weights> member(const Linear& linear, Use use);
  /// Cuts of parts that it lacks are ignored.
  Placed column_parallel(const Linear& linear, std::initializer_list<Cut> cuts,
                         Use use = Use::kEachToken);
  /// Its outputs are then terms of an all-reduce.
  Placed row_parallel(const Linear& linear, Range inputs);
  /// With one output for each token.
  Placed vocabulary_parallel(const Linear& linear);
  /// Likewise, to look tokens up in.
  Placed embedding(Linear linear);

  Array allocate(DType dtype, std::initializer_list<int64_t> shape) const;
  /// As ModelBackend::reserve.
  Array reserve(DType dtype, std::initializer_list<int64_t> shape) const;
  /// The number of the pool with this window, which is started if it is new.
  size_t pool(const Footprint::Pool& wanted);
  int64_t pages(size_t pool) const { return memory ? memory->pages[pool] : 1; }
  /// One layer's part of a pool. The first axis goes through its pages(), in order. If the
  /// placement keeps keys, they are only reserved.
  Array allocate_pages(size_t pool, DType dtype, std::initializer_list<int64_t> shape);

  const Placement& placement;
  const Rank rank = placement.rank();
  const MemoryPlan* const memory;
  CacheGroups& groups;
  Footprint& footprint = totals_->footprint;
  std::vector<std::vector<Array>>& pool_arrays = totals_->pool_arrays;
  Placer* for_experts = nullptr;  // if those of the next blocks are offloaded

 private:
  std::shared_ptr<Weights> pack(Linear linear, Use use);
  Placed clipped(const Linear& linear, Use use);
  void place_adapters(const Linear& linear, Use use, PlacedLinear& placed);
  StoredMatrix widen(const StoredMatrix& matrix, std::vector<float>& values) const;

  OnPlaced on_placed_;
  bool is_host_ = false;
};

}  // namespace foveal::engine
