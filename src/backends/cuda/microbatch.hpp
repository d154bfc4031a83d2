#pragma once

#include "backends/cuda/arguments.hpp"
#include "backends/gpu/item_planner.hpp"

namespace foveal::cuda {

struct Launches {
  std::vector<AttentionArguments> attention;
  FinishArguments finish;
};

/// Some tokens of a plan, as the kernels read them. It lasts no longer than the plan.
///
/// Lengths and pages are in its table. Launches change only with the number of items, which is
/// padded, so that a graph can be replayed as sequences grow.
class FOVEAL_INTERNAL Microbatch {
 public:
  /// As many as it takes for their states to fit in scratch. If `deterministic`, a row's bits
  /// depend on no other row.
  static std::vector<Microbatch> divide(const Plan& plan, DType element, bool deterministic);
  /// All tokens, for any element, in exactly the plan's padded_items for each pass.
  static Microbatch padded(const Plan& plan);

  const Table& table() const { return table_; }
  int64_t state_bytes() const { return state_bytes_; }
  Launches launches(const Problem& problem, DType element, const void* table, void* states) const;

 private:
  struct Dispatch {
    gpu::Dispatch kind;
    Table::Place<gpu::Item> items;
    int64_t count;
    bool tiles_in_pages;
  };

  Microbatch(const Plan& plan, const gpu::Microbatch& tokens, const gpu::MicrobatchItems& items,
             int64_t state_bytes);

  const Plan* plan_;
  gpu::Microbatch tokens_;
  int64_t state_bytes_;
  Table table_;
  Table::Place<gpu::Query> queries_;
  Table::Place<double> turns_;
  Table::Place<int64_t> positions_;
  Table::Place<uint32_t> pages_;
  std::vector<Dispatch> dispatches_;
};

}  // namespace foveal::cuda
