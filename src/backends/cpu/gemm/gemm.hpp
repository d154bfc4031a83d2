#pragma once

#include "backends/cpu/gemm/packed_weights.hpp"
#include "backends/cpu/ops/kernels.hpp"
#include "backends/cpu/parallel.hpp"
#include "backends/cpu/scratch.hpp"

namespace foveal::cpu {

/// Divides among threads any number of GEMMs over the rows of one input, as one job.
class Gemm {
 public:
  void clear();
  /// out = rows W, or out += rows W. The rows of out are `stride` apart. It leaves out the
  /// panels past so many `outputs`.
  void add(const Weights& weights, Range rows, float* out, int64_t stride, bool accumulate,
           int64_t outputs = INT32_MAX);

  /// row_at(index) gives the features of each row of the input.
  template <class RowAt>
  void run(int64_t rows, const RowAt& row_at, const Norm& norm) {
    const int workers = threads();
    reserve(rows, workers);
    cut_into_units(workers);
    constexpr int64_t kPartElements = 8192;
    const int64_t part = ceil_div(kPartElements, inputs_);
    parallel_for<Deal::kInRuns>(ceil_div(rows, part), workers, [&](int64_t index, Worker worker) {
      for (int64_t row = index * part; row < std::min(rows, (index + 1) * part); ++row) {
        prepare(row_at(row), norm, row, worker);
      }
    });
    parallel_for<Deal::kInRuns>(units_, workers,
                                [&](int64_t unit, Worker worker) { multiply(unit, worker); });
  }

 private:
  /// One NUMA node's slice of a projection. A unit is a block of rows times a part of a panel.
  struct Job {
    const Panels* first;
    const Panels* second;  // that the first one gates, or null
    Gate gate;
    Range rows;
    Outputs out;
    std::pair<int64_t, int64_t> order;  // by node, and then as they were added
    Range panels;
    int64_t blocks;
    int64_t columns = kPanelColumns;  // of a part
    int64_t first_unit = 0;

    int64_t units() const { return blocks * (kPanelColumns / columns) * panels.size(); }
    /// Only the last ends in a partial tile.
    Range block(int64_t index) const {
      const int64_t tile = first->kernels->tile_rows;
      const Range tiles = Range{0, ceil_div(rows.size(), tile)}.part(index, blocks);
      return Range{tiles.begin * tile, tiles.end * tile}.shift(rows.begin).intersect(rows);
    }
  };
  /// Each kind of kernel rounds the input in its own way.
  struct Input {
    const GemmKernels* kernels;
    PackedActivations packed;
  };
  struct ThreadMemory {
    std::array<float*, 2> sums;
    float* normed;
    std::byte* panel;
  };

  static constexpr int64_t kMostBlockRows = 264;

  void cut_into_units(int workers);
  void reserve(int64_t rows, int workers);
  ThreadMemory divide(Arena& arena) const;
  ThreadMemory memory_of(Worker worker) const;
  void prepare(const float* x, const Norm& norm, int64_t row, Worker worker) const;
  void multiply(int64_t unit, Worker worker) const;

  const TokenKernels& tokens_ = token_kernels();
  std::vector<Job> jobs_;
  std::vector<Input> kinds_;
  int64_t inputs_ = 0;
  int64_t units_ = 0;
  int64_t mapped_panel_bytes_ = 0;
  ScratchMemory scratch_;
  std::byte* thread_memory_ = nullptr;
  int64_t thread_bytes_ = 0;
};

}  // namespace foveal::cpu
