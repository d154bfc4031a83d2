// Runs a plan's tasks on the threads, for a caller's arrays and the engine's KV cache alike.
#pragma once

#include "backends/cpu/arena.hpp"
#include "backends/cpu/attention/kernels.hpp"

namespace foveal::cpu {

struct AttentionWorkspace {
  AttentionWorkspace(const AttentionKernels& kernels, const Plan& plan, Arena arena = Arena())
      : split_states(arena.take<float>(plan.split_states * state_floats(plan.heads))),
        carried_states(arena.take<float>(plan.carried_states() * state_floats(plan.heads))),
        thread_bytes(kernels.scratch_bytes(plan)),
        threads(arena.take<std::byte>(plan.threads * thread_bytes)),
        bytes(arena.used()) {}

  float* split_states;
  float* carried_states;
  int64_t thread_bytes;
  std::byte* threads;
  int64_t bytes;
};

/// `memory` is aligned to a cache line, and has the bytes of an AttentionWorkspace.
inline void run_attention(const AttentionKernels& kernels, const Plan& plan, const Problem& problem,
                          std::byte* memory, const KvCacheOperands* cache = nullptr) {
  const AttentionWorkspace own(kernels, plan, Arena(memory));
  for (const Pass& pass : plan.passes) {
    const AttentionRun run{plan, problem, cache, pass, own.split_states, own.carried_states};
    parallel_for(std::ssize(pass.tasks), plan.threads, [&](int64_t index, Worker worker) {
      std::byte* scratch = own.threads + worker.index() * own.thread_bytes;
      if (pass.tasks[index].valid()) kernels.attend(run, pass.tasks[index], scratch, worker);
    });
    const int64_t parts = plan.threads;
    parallel_for(std::ssize(pass.merges) * parts, plan.threads, [&](int64_t index, Worker) {
      const Task& merge = pass.merges[index / parts];
      kernels.merge(run, merge, Range{0, merge.states()}.part(index % parts, parts));
    });
  }
}

}  // namespace foveal::cpu
