// What this process may use of the machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "foveal/export.h"

namespace foveal::os {

/// The CPUs in this thread's affinity mask.
std::vector<int> allowed_cpus();

/// Physical performance cores among `cpus`, capped by the cgroup quota. `root` holds /sys and
/// /proc.
int usable_cores(std::span<const int> cpus, const std::filesystem::path& root = "/");

/// Bytes that can still be committed, within the limits of the cgroup and the process.
FOVEAL_INTERNAL int64_t available_memory(const std::filesystem::path& root = "/");

/// Bytes of second-level cache for one core.
FOVEAL_INTERNAL int64_t core_cache_bytes();

bool has_arm_byte_dot();
bool has_arm_bfloat16();

/// Asks that every thread may use AMX. From then on, Linux refuses alternate signal stacks too
/// small for its registers; if one is already in place, the answer is no.
bool request_amx();

/// Registers a function to run in the child after each fork.
void on_fork_in_child(void (*handler)());

}  // namespace foveal::os
