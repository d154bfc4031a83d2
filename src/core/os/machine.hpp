// What this process may use of the machine.
#pragma once

#include <bitset>
#include <cstdint>
#include <thread>
#include <vector>

#include "foveal/export.h"

namespace foveal::os {

/// On Windows, each processor group has 64 bits of it.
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
  int group = 0;  // Windows' processor group: no mask can span two
};

/// The physical performance cores among `cpus`, in order of node.
std::vector<Core> performance_cores(const CpuSet& cpus);
/// How many cores' time a container allows, or INT32_MAX.
int64_t cpu_quota();

/// Bytes that can still be committed without swapping, within any limits on the process.
FOVEAL_INTERNAL int64_t available_memory();

/// Bytes of second-level cache for one core.
FOVEAL_INTERNAL int64_t core_cache_bytes();
inline constexpr int64_t kUsualCacheBytes = int64_t{1} << 20;  // if the system does not tell

struct ArmFeatures {
  bool dotprod = false, bf16 = false, i8mm = false;
};
ArmFeatures arm_features();

/// Asks that every thread may use AMX. From then on, Linux refuses alternate signal stacks too
/// small for its registers; if one is already in place, the answer is no.
bool request_amx();

}  // namespace foveal::os
