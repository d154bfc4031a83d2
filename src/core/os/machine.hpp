// What this process may use of the machine.
#pragma once

#include <bitset>
#include <cstdint>
#include <filesystem>
#include <thread>
#include <vector>

#include "foveal/export.h"

namespace foveal::os {

using CpuSet = std::bitset<1024>;

/// This thread's affinity mask.
CpuSet allowed_cpus();
/// Sets another thread's, where the system allows it.
void confine(std::thread& thread, const CpuSet& cpus);
/// The one that this thread is on, or -1.
int current_cpu();

struct Core {
  int node;  // NUMA
  CpuSet cpus;
};

/// The physical performance cores among `cpus`, in order of node. `root` holds /sys and /proc.
std::vector<Core> performance_cores(const CpuSet& cpus, const std::filesystem::path& root = "/");
/// Their number, capped by the cgroup quota.
int usable_cores(const CpuSet& cpus, const std::filesystem::path& root = "/");

/// Bytes that can still be committed, within the limits of the cgroup and the process.
FOVEAL_INTERNAL int64_t available_memory(const std::filesystem::path& root = "/");

/// Bytes of second-level cache for one core.
FOVEAL_INTERNAL int64_t core_cache_bytes();

bool has_arm_byte_dot();
bool has_arm_bfloat16();
bool has_arm_byte_matrices();

/// Asks that every thread may use AMX. From then on, Linux refuses alternate signal stacks too
/// small for its registers; if one is already in place, the answer is no.
bool request_amx();

/// Registers a function to run in the child after each fork.
FOVEAL_INTERNAL void on_fork_in_child(void (*handler)());

}  // namespace foveal::os
