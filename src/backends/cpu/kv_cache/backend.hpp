#pragma once

#include "backends/cpu/attention/driver.hpp"
#include "backends/cpu/dispatch.hpp"
#include "backends/cpu/kv_cache/kernels.hpp"
#include "backends/cpu/kv_cache/row_cache.hpp"
#include "backends/cpu/parallel.hpp"
#include "backends/cpu/scratch.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {

/// The CPU's ops on the KV cache, divided among threads.
class KvCacheBackend : public ModelBackend {
 public:
  int64_t page_bytes(const KvCacheShape& shape) const override {
    if (!shape.in_rows) return shape.heads.kv_heads * kernels_for(shape).head_bytes(shape);
    return page_bytes_in_rows(shape);
  }

  Tiling tiling(const KvCacheShape& shape) const override {
    const Heads& heads = shape.heads;
    if (shape.in_rows) return attention_backend().tiling(heads);
    const int64_t row_bytes = 4 * (heads.head_size + heads.rope_size + heads.value_size);
    const int64_t multiple = kernels_for(shape).attention.tile_rows;
    const int64_t fitting = round_down(os::core_cache_bytes() / 2 / row_bytes, multiple);
    return {.least_rows = 96,
            .ample_rows = 96,
            .most_rows = std::max<int64_t>(96, fitting),
            .row_multiple = multiple};
  }

  void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
             const KvCache& cache) override {
    if (cache.in_rows) return RowCacheOps::store(keys, values, slots, cache);
    constexpr int64_t kRun = 16;  // neighbours in a page share lanes and cache lines
    const KvCacheKernels& kernels = kernels_for(cache);
    const int64_t tokens = slots.shape[0];
    const auto* slot = static_cast<const int64_t*>(slots.data);
    const auto boundary = [&](int64_t token) {
      while (token > 0 && token < tokens && slot[token] / kRun == slot[token - 1] / kRun) ++token;
      return std::min(token, tokens);
    };
    const int64_t heads = cache.heads.kv_heads;
    parallel_for<Deal::kInRuns>(
        ceil_div(tokens, kRun) * heads, threads(), [&](int64_t unit, Worker) {
          const int64_t first = unit / heads * kRun;
          kernels.store(keys, values, slot, {boundary(first), boundary(first + kRun)}, unit % heads,
                        cache);
        });
  }

  void load_keys(const KvCache& cache, const Tensor& slots, const Tensor& out) override {
    const KvCacheKernels& kernels = kernels_for(cache);
    parallel_each(out.shape[0], out.shape[1], [&](int64_t token) {
      kernels.load_key(cache, static_cast<const int64_t*>(slots.data)[token],
                       floats_of(out, token));
    });
  }

  void attend(const Plan& plan, const Problem& problem, const HeadParts& queries,
              const KvCache& cache) override {
    if (cache.in_rows) return rows_.attend(plan, problem, queries, cache);
    const AttentionKernels& kernels = kernels_for(cache).attention;
    const KvCacheOperands operands{queries, cache};
    run_attention(kernels, plan, problem, scratch_.reserve(AttentionWorkspace(kernels, plan).bytes),
                  &operands);
  }

  void select_keys(const Plan& plan, const Selection& selection, const HeadPart& queries,
                   const KvCache& cache) override {
    rows_.select_keys(plan, selection, queries, cache);
  }

 protected:
  ScratchMemory scratch_;

 private:
  static const KvCacheKernels& kernels_for(const KvCacheShape& shape) {
    const InstructionSet& instructions = active_instruction_set();
    if (is_quantized(shape.dtype))
      return byte_kernels_of<ByteCacheKernels>(instructions.bytes).of(shape.dtype);
    return float_kernels_of<FloatCacheKernels>(instructions.for_floats(shape.dtype))
        .of(shape.dtype);
  }

  RowCacheOps rows_;
};

}  // namespace foveal::cpu
