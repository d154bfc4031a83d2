#include "backends/cpu/gemm/gemm.hpp"

#include "backends/cpu/processor.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {

void Gemm::clear() {
  jobs_.clear();
  kinds_.clear();
  mapped_panel_bytes_ = 0;
}

void Gemm::add(const Weights& weights, Range rows, float* out, int64_t stride, bool accumulate,
               int64_t outputs) {
  static const int64_t cache_bytes = os::core_cache_bytes();
  const auto& packed = static_cast<const PackedWeights&>(weights);
  inputs_ = weights.inputs;
  for (const Panels& part : packed.parts) {
    if (std::ranges::count(kinds_, part.kernels, &Input::kernels) == 0) {
      kinds_.push_back({part.kernels, {}});
    }
    if (part.is_mapped()) {
      mapped_panel_bytes_ = std::max(mapped_panel_bytes_, part.panel_bytes());
    }
  }
  const bool gated = packed.gate.kind != Gate::kNone && packed.parts.size() > 1;
  for (const Panels& part : std::span(packed.parts).first(gated ? 1 : packed.parts.size())) {
    // A block of rows stays in the core's cache while the panels stream past it.
    const int64_t fitting = cache_bytes / 2 / part.kernels->input_row_bytes(inputs_);
    const int64_t most = std::clamp<int64_t>(fitting, 96, kMostBlockRows);
    const int64_t blocks = ceil_div(rows.size(), round_down(most, part.kernels->tile_rows));
    for (int64_t node = 0; node < std::ssize(part.slices); ++node) {
      const Range panels =
          part.slices[node].panels.intersect({0, ceil_div(outputs, kPanelColumns)});
      if (panels.empty()) continue;
      jobs_.push_back({&part,
                       gated ? &packed.parts[1] : nullptr,
                       packed.gate,
                       rows,
                       Outputs{out, stride, accumulate},
                       {node, std::ssize(jobs_)},
                       panels,
                       blocks});
    }
    out += part.outputs();
  }
}

/// With few units each, threads wait long for the last one. Then panels are cut into parts, and
/// rows into more blocks, which costs more: each block reads the weights again.
void Gemm::cut_into_units(int workers) {
  constexpr int64_t kUnitsEach = 8;
  constexpr int64_t kLeastBlockRows = 48;
  constexpr int64_t kMemoryBoundRows = 16;
  const auto count_units = [&] {
    units_ = 0;
    for (Job& job : jobs_) job.first_unit = std::exchange(units_, units_ + job.units());
    return units_;
  };
  std::ranges::sort(jobs_, {}, &Job::order);
  const bool scarce = count_units() < kUnitsEach * workers && workers > 1;
  if (mapped_panel_bytes_ > 0) return;  // which would be packed again for each unit
  for (Job& job : jobs_) {
    const bool fewer_streams = kPrefersFewStreams && job.rows.size() <= kMemoryBoundRows;
    if (!scarce && !fewer_streams) continue;
    const auto least = [&](const Panels* part) {
      return part == nullptr ? 0 : part->kernels->least_columns(job.rows.size());
    };
    job.columns = std::max(least(job.first), least(job.second));
  }
  const int64_t factor = ceil_div(kUnitsEach * workers, std::max<int64_t>(count_units(), 1));
  if (!scarce) return;
  for (Job& job : jobs_) {
    job.blocks =
        std::max(job.blocks, std::min(job.blocks * factor, job.rows.size() / kLeastBlockRows));
  }
  count_units();
}

Gemm::ThreadMemory Gemm::divide(Arena& arena) const {
  constexpr int64_t kSums = kMostBlockRows * kPanelColumns;
  return {{arena.take<float>(kSums), arena.take<float>(kSums)},
          arena.take<float>(inputs_),
          arena.take<std::byte>(mapped_panel_bytes_)};
}

Gemm::ThreadMemory Gemm::memory_of(Worker worker) const {
  Arena arena(thread_memory_ + worker.index() * thread_bytes_);
  return divide(arena);
}

void Gemm::reserve(int64_t rows, int workers) {
  Arena one_thread;
  divide(one_thread);
  thread_bytes_ = round_up(one_thread.used(), int64_t{64} << 10);  // seldom changes, so stays warm
  int64_t bytes = workers * thread_bytes_;
  for (const Input& kind : kinds_) bytes += rows * kind.kernels->input_row_bytes(inputs_);
  Arena arena(scratch_.reserve(bytes));
  thread_memory_ = arena.take<std::byte>(workers * thread_bytes_);
  for (Input& kind : kinds_) {
    kind.packed = {arena.take<std::byte>(rows * kind.kernels->input_row_bytes(inputs_)), rows};
  }
}

void Gemm::prepare(const float* x, const Norm& norm, int64_t row, Worker worker) const {
  if (norm) {
    float* normed = memory_of(worker).normed;
    tokens_.normalize(x, norm, normed);
    x = normed;
  }
  for (const Input& kind : kinds_) kind.kernels->prepare(x, inputs_, kind.packed, row);
}

void Gemm::multiply(int64_t unit, Worker worker) const {
  const Job& job = *std::prev(std::ranges::upper_bound(jobs_, unit, {}, &Job::first_unit));
  // Consecutive units read on along the same strips.
  const int64_t pass = (unit - job.first_unit) / job.panels.size();
  const int64_t index = job.panels.begin + (unit - job.first_unit) % job.panels.size();
  const int64_t column = index * kPanelColumns + pass * job.columns % kPanelColumns;
  if (column >= job.first->outputs()) return;
  const Range rows = job.block(pass * job.columns / kPanelColumns);
  const ThreadMemory memory = memory_of(worker);
  const auto sum = [&](const Panels* part, float* sums) -> PanelSums {
    if (part == nullptr) return {};
    const PackedActivations packed =
        std::ranges::find(kinds_, part->kernels, &Input::kernels)->packed;
    Panel panel = part->panel(index, memory.panel);
    panel.data = panel.strip(column % kPanelColumns / part->kernels->lanes);
    panel.columns = job.columns;
    part->kernels->multiply(panel, packed, rows, sums);
    return {sums, part->bias.empty() ? nullptr : &part->bias[column], part->source.factor};
  };
  const PanelSums first = sum(job.first, memory.sums[0]);
  const PanelSums second = sum(job.second, memory.sums[1]);
  Outputs out = job.out;
  out.data += (rows.begin - job.rows.begin) * out.stride + column;
  tokens_.finish_panel(first, second, job.gate, rows.size(),
                       std::min(job.columns, job.first->outputs() - column), out);
}

}  // namespace foveal::cpu
