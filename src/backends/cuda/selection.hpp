#pragma once

#include "backends/cuda/arguments.hpp"
#include "backends/gpu/candidates.hpp"

namespace foveal::cuda {

/// An indexer's plan, as the kernels read it.
class SelectionTable {
 public:
  explicit SelectionTable(const Plan& plan) : plan_(plan), candidates_(plan, kScratchBytes) {}

  const Table& table() const { return table_; }
  int64_t score_bytes() const { return 4 * candidates_.together * candidates_.stride; }

  /// Calls visit(arguments) for as many tokens at a time as have room for their scores.
  template <class Visit>
  void for_each_launch(const Selection& selection, const void* table, void* scores,
                       const Visit& visit) const {
    const int64_t tokens = std::ssize(candidates_.tokens);
    for (int64_t first = 0; first < tokens; first += candidates_.together) {
      visit(SelectArguments{
          tokens_.in(table) + first, pages_.in(table), view_of(selection.q), view_of(selection.k),
          view_of(selection.weights), view_of(selection.out), static_cast<uint32_t*>(scores),
          std::min(candidates_.together, tokens - first), candidates_.stride,
          static_cast<uint32_t>(std::min<int64_t>(plan_.page_size, UINT32_MAX)),
          static_cast<int>(plan_.heads.query_heads), static_cast<int>(selection.count()),
          static_cast<int>(selection.ratio)});
    }
  }

 private:
  static constexpr int64_t kScratchBytes = 32 << 20;

  const Plan& plan_;
  gpu::CandidateTable candidates_;
  Table table_;
  Table::Place<gpu::Candidates> tokens_ = table_.add(candidates_.tokens);
  Table::Place<uint32_t> pages_ = table_.add(candidates_.pages);  // last: more move nothing
};

}  // namespace foveal::cuda
