// Attention over a caller's own arrays.
#include "backends/cpu/attention/direct_reader.hpp"
#include "backends/cpu/attention/indexer.hpp"
#include "backends/cpu/attention/loop.hpp"
#include "backends/cpu/attention/packing_reader.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

/// A packed tile leaves most of the core's cache to the rows.
int64_t packed_tile_keys(const Plan& plan, int64_t rows) {
  constexpr uint64_t kTileBytes = 300 << 10;
  if (rows <= kFewRows) return kFewRowsTileKeys;
  const int64_t key_bytes = (plan.key_size() + plan.heads.value_size) * kSize<Element>;
  const auto keys = static_cast<int64_t>(std::bit_floor(kTileBytes / key_bytes));
  return std::clamp(keys, kFewRowsTileKeys, kMaxTileKeys);
}

int64_t scratch_bytes(const Plan& plan) {
  return std::max(thread_bytes<DirectReader>(plan),
                  thread_bytes<PackingReader>(plan, kMaxTileKeys));
}

void attend(const AttentionRun& run, const Task& task, std::byte* memory, Worker worker) {
  // The request decides, and never the task, since the two readers round differently.
  const int64_t rows = run.plan.rows_together(run.pass.requests[task.request]);
  if (rows <= DirectReader::kMostRows) {
    Loop<DirectReader>(run, task, Arena(memory)).run(worker);
  } else {
    Loop<PackingReader>(run, task, Arena(memory), packed_tile_keys(run.plan, rows)).run(worker);
  }
}

int64_t indexer_bytes(const Plan& shape) {
  Arena arena;
  const Indexer indexer(shape, arena);
  return arena.used();
}

void score_keys(const IndexerRun& run, const Task& task, std::span<TopKeys> best, std::byte* memory,
                Worker worker) {
  Arena arena(memory);
  Indexer(run.shape, arena).score(run, task, best, worker);
}

constexpr LibraryKernels kKernels{
    {kGroupRows, scratch_bytes, attend, merge<StridedReader>}, indexer_bytes, score_keys};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(LibraryKernels)
