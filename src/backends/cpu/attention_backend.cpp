#include "backends/cpu/attention_backend.hpp"

#include <memory>

#include "backends/cpu/attention/driver.hpp"
#include "backends/cpu/attention/selector.hpp"
#include "backends/cpu/attention/workspace.hpp"
#include "backends/cpu/dispatch.hpp"
#include "backends/cpu/parallel.hpp"
#include "core/error.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {
namespace {

class Backend final : public ThreadedBackend {
 public:
  Tiling tiling(const Heads& heads) const override {
    // Most of the core's cache is for queries and states, and the rest for tiles.
    const int64_t row_bytes = 4 * (heads.head_size + heads.rope_size + heads.value_size);
    const int64_t multiple = bfloat16_.tile_rows;
    return {
        .few_rows = kFewRows,
        .least_rows = 96,
        .most_rows = std::max<int64_t>(96, round_down(cache_bytes_ * 3 / 4 / row_bytes, multiple)),
        .row_multiple = multiple,
        .most_heads =
            std::clamp<int64_t>(cache_bytes_ / 2 / (kFewRowsTileKeys * row_bytes), 1, 32)};
  }

  size_t workspace_bytes(const Plan& plan) const override {
    return kCacheLine + std::max(AttentionWorkspace(float32_, plan).bytes,
                                 AttentionWorkspace(bfloat16_, plan).bytes);
  }

  void attend(const Plan& plan, const Problem& problem, const Execution& execution) override {
    const size_t needed = workspace_bytes(plan);
    const size_t given = plan.lists ? 0 : execution.workspace.size();  // sized for no lists
    require(given == 0 || given >= needed, "workspace has ", given, " bytes, but the plan needs ",
            needed);
    const OwnWorkspace own(given == 0 ? needed : 0);
    std::byte* memory = given == 0 ? own.data() : execution.workspace.data();
    const bool narrow = exact_in_bfloat16(plan, problem) || rounds_to_bfloat16(problem);
    run_attention(narrow ? bfloat16_ : float32_, plan, problem,
                  memory + -reinterpret_cast<uintptr_t>(memory) % kCacheLine);
  }

  void select_keys(const Plan& plan, const Selection& selection,
                   const Execution& /*execution*/) override {
    const bool narrow =
        (fits(selection.q.dtype) && fits(selection.k.dtype)) || rounds_to_bfloat16(selection);
    cpu::select_keys(narrow ? bfloat16_ : float32_, plan, selection);
  }

  /// A task is one head of a sequence, whose state then stays in its core's cache.
  void apply_delta_rule(const DeltaProblem& problem, const Execution& /*execution*/) override {
    const int workers = threads();
    const int64_t floats = delta_scratch_floats(problem.key_size(), problem.value_size());
    const OwnWorkspace own(4 * floats * workers);
    const std::span jobs = problem.jobs;
    parallel_for(std::ssize(jobs) * problem.heads(), workers, [&](int64_t task, Worker worker) {
      float* scratch = reinterpret_cast<float*>(own.data()) + worker.index() * floats;
      for (int64_t round = 0, index = task / problem.heads();
           index < std::ssize(jobs) && jobs[index].round == round && !worker.interrupted();
           ++round, ++index) {
        delta_.run_chunk(problem, jobs[index], task % problem.heads(), scratch);
      }
    });
  }

  void append(const Append& job, const Execution& /*execution*/) override {
    parallel_ranges(std::ssize(job.slots), job.heads * job.source.size,
                    [&](Range tokens) { rows_.append(job, tokens); });
  }

  void classify_mask(const Tensor& mask, const Tensor& tiles,
                     const Execution& /*execution*/) override {
    parallel_ranges(count_indices(tiles, tiles.rank - 1),
                    kMaskTileQueries * mask.shape[mask.rank - 1],
                    [&](Range tile_rows) { rows_.classify_mask(mask, tiles, tile_rows); });
  }

  void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                    const Execution& /*execution*/) override {
    parallel_ranges(count_elements(result.lse),
                    std::ssize(states) * result.out.shape[result.out.rank - 1],
                    [&](Range rows) { rows_.merge_states(states, result, rows); });
  }

  void softcap(const Tensor& x, float cap, const Tensor& out,
               const Execution& /*execution*/) override {
    parallel_ranges(count_elements(x), 1,
                    [&](Range elements) { rows_.softcap(x, cap, out, elements); });
  }

 private:
  static bool fits(DType dtype) { return dtype == DType::kBfloat16 || is_float8(dtype); }
  static bool rounds_to_bfloat16(const auto& arrays) {
    return arrays.rounds_queries && fits(arrays.k.dtype);
  }

  /// Bfloat16 dots hold these inputs exactly, and round weights no more than the output is rounded.
  /// Rotated queries and keys are no longer bfloat16 numbers.
  static bool exact_in_bfloat16(const Plan& plan, const Problem& problem) {
    return problem.out.dtype == DType::kBfloat16 && !plan.rotary && fits(problem.q.dtype) &&
           fits(problem.k.dtype) && fits(problem.v.dtype) &&
           (!problem.q_rope || fits(problem.q_rope.dtype)) &&
           (!problem.k_rope || fits(problem.k_rope.dtype));
  }

  const InstructionSet& instructions_ = active_instruction_set();
  const LibraryKernels& float32_ = float_kernels_of<LibraryKernels>(instructions_.float32);
  const LibraryKernels& bfloat16_ = float_kernels_of<LibraryKernels>(instructions_.bfloat16);
  const RowKernels& rows_ = float32_kernels_of<RowKernels>(instructions_.float32);
  const DeltaKernels& delta_ = float32_kernels_of<DeltaKernels>(instructions_.float32);
  const int64_t cache_bytes_ = os::core_cache_bytes();
};

}  // namespace

ThreadedBackend& attention_backend() {
  // Never destroyed: a daemon thread may still be in a call when the process exits.
  static auto* const backend = new Backend;
  return *backend;
}

}  // namespace foveal::cpu
