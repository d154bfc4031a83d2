// The ops on a KV cache in rows, which the attention library reads as it would a caller's. A packed
// page would spread one key over hundreds of cache lines.
#pragma once

#include "backends/cpu/attention_backend.hpp"
#include "backends/cpu/ops/kernels.hpp"
#include "backends/cpu/parallel.hpp"
#include "backends/cpu/scratch.hpp"
#include "core/cache_rows.hpp"

namespace foveal::cpu {

/// To the rows of `to` [rows, heads, size] in order or, with `slots`, to those.
inline void move_heads(const HeadPart& from, const Tensor& to, const Tensor* slots = nullptr) {
  if (from.x.rank == 0) return;
  const TokenKernels& kernels = token_kernels();
  const int64_t heads = to.shape[1];
  parallel_each((slots ? *slots : to).shape[0] * heads, 4 * to.shape[2], [&](int64_t index) {
    const int64_t token = index / heads;
    const int64_t row = slots ? static_cast<const int64_t*>(slots->data)[token] : token;
    kernels.move_head(from, token, index % heads, row_of(to, row * heads + index % heads));
  });
}

class RowCacheOps {
 public:
  static void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                    const KvCache& cache) {
    const CacheRows rows(cache);
    move_heads(keys[0], rows.keys(), &slots);
    move_heads(keys[1], rows.rope(), &slots);
    if (!cache.latent) move_heads({values}, rows.values(), &slots);
  }

  void attend(const Plan& plan, const Problem& given, const HeadParts& queries,
              const KvCache& cache) {
    Problem problem = CacheRows(cache).complete(given);
    problem.q = load(queries[0], scratch_[0]);
    if (plan.heads.rope_size > 0) problem.q_rope = load(queries[1], scratch_[1]);
    problem.rounds_queries = true;
    attention_backend().attend(plan, problem, {});
  }

  void select_keys(const Plan& plan, const Selection& given, const HeadPart& queries,
                   const KvCache& cache) {
    Selection selection = CacheRows(cache).complete(given);
    selection.q = load(queries, scratch_[0]);
    selection.rounds_queries = true;
    attention_backend().select_keys(plan, selection, {});
  }

 private:
  static Rows load(const HeadPart& part, ScratchMemory& scratch) {
    Tensor loaded = part.x;
    if (part.norm != nullptr || part.rotations != nullptr) {
      loaded = {scratch.reserve<float>(count_elements(part.x)), DType::kFloat32,
                shape_of(part.x).sizes};
      move_heads(part, loaded);
    }
    return Rows(insert_axis(loaded, 0), false);
  }

  std::array<ScratchMemory, 2> scratch_;
};

}  // namespace foveal::cpu
