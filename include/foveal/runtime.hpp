#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "foveal/export.h"

namespace foveal {

inline constexpr int kMaxThreads = 1024;

FOVEAL_API std::string_view version() noexcept;

/// The CPU instruction set in use: the best one present, or the one that FOVEAL_ISA names.
FOVEAL_API std::string_view instruction_set();

/// How many CPU threads a call may use: FOVEAL_THREADS, or else the physical performance cores
/// that affinity and the cgroup quota allow.
FOVEAL_API int threads();

/// Applies to later calls and plans, in the whole process. 0 restores the default.
FOVEAL_API void set_threads(int count);

/// Where a call runs.
struct Execution {
  /// The CPU's scratch for this call alone. If empty, each calling thread keeps and reuses its own.
  std::span<std::byte> workspace;
  /// The device's queue. The CPU has none, and WebGPU always uses its device's one.
  void* stream = nullptr;
  /// Memory on CUDA, where AttentionPlan::upload() puts a plan and run() then reads it.
  std::span<std::byte> plan_buffer;
};

}  // namespace foveal
