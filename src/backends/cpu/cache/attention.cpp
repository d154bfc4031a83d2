#include "backends/cpu/cache/attention.hpp"

#include "backends/cpu/cache/kernels.hpp"
#include "backends/cpu/parallel.hpp"
#include "backends/cpu/target.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {
namespace {

const CacheKernels& kernels_for(const CacheShape& shape) {
  const InstructionSet& instructions = active_instruction_set();
  if (shape.dtype == DType::kInt8) return byte_kernels_of<ByteCacheKernels>(instructions.bytes);
  return kernels_of<FloatCacheKernels>(instructions.for_floats(shape.dtype)).of(shape.dtype);
}

}  // namespace

int64_t cache_page_bytes(const CacheShape& shape) {
  return shape.heads.kv_heads * kernels_for(shape).head_bytes(shape);
}

Tiling cache_tiling(const CacheShape& shape) {
  const Heads& heads = shape.heads;
  const int64_t row_bytes = 4 * (heads.head_size + heads.rope_size + heads.value_size);
  const int64_t multiple = kernels_for(shape).tile_rows;
  const int64_t fitting = round_down(os::core_cache_bytes() / 2 / row_bytes, multiple);
  return {.least_rows = 96,
          .ample_rows = 96,
          .most_rows = std::max<int64_t>(96, fitting),
          .row_multiple = multiple};
}

void store_in_cache(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const Cache& cache) {
  constexpr int64_t kRun = 16;  // neighbours in a page share lanes and cache lines
  const CacheKernels& kernels = kernels_for(cache);
  const int64_t tokens = slots.shape[0];
  const auto* slot = static_cast<const int64_t*>(slots.data);
  const auto boundary = [&](int64_t token) {
    while (token > 0 && token < tokens && slot[token] / kRun == slot[token - 1] / kRun) ++token;
    return std::min(token, tokens);
  };
  const int64_t heads = cache.heads.kv_heads;
  parallel_shares(ceil_div(tokens, kRun) * heads, threads(), [&](int64_t unit, Worker) {
    const int64_t first = unit / heads * kRun;
    kernels.store(keys, values, slot, {boundary(first), boundary(first + kRun)}, unit % heads,
                  cache);
  });
}

void load_from_cache(const Cache& cache, const Tensor& slots, const Tensor& out) {
  const CacheKernels& kernels = kernels_for(cache);
  parallel_each(out.shape[0], out.shape[1], [&](int64_t token) {
    kernels.load_key(cache, static_cast<const int64_t*>(slots.data)[token], floats_of(out, token));
  });
}

void attend_to_cache(const Plan& plan, const HeadParts& queries, const Cache& cache,
                     const Array& sinks, const Tensor& out, ScratchMemory& scratch) {
  const CacheKernels& kernels = kernels_for(cache);
  Problem problem;
  problem.out = Rows(insert_axis(out, 0), false);
  if (sinks) problem.sinks = Rows(insert_axis(insert_axis(insert_axis(sinks, 0), 2), 3));

  const int64_t thread_bytes = kernels.scratch_bytes(plan, cache);
  const int64_t split = plan.split_states * state_floats(plan.heads);
  const int64_t carried = plan.carried_states() * state_floats(plan.heads);
  Arena arena(scratch.reserve(plan.threads * thread_bytes + 4 * (split + carried)));
  auto* thread_memory = arena.take<std::byte>(plan.threads * thread_bytes);
  auto* split_states = arena.take<float>(split);
  auto* carried_states = arena.take<float>(carried);

  for (const Pass& pass : plan.passes) {
    const CacheRun run{{plan, problem, pass, split_states, carried_states}, queries, cache};
    parallel_for(std::ssize(pass.tasks), plan.threads, [&](int64_t index, Worker worker) {
      kernels.attend(run, pass.tasks[index], thread_memory + worker.index() * thread_bytes, worker);
    });
    parallel_for(std::ssize(pass.merges), plan.threads,
                 [&](int64_t index, Worker) { kernels.merge(run, pass.merges[index]); });
  }
}

}  // namespace foveal::cpu
