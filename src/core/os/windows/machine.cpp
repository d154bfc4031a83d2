#include "core/os/windows/machine.hpp"

#include <psapi.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <tuple>

#include "core/arithmetic.hpp"

namespace foveal::os {
namespace {

constexpr size_t kGroupSize = 64;
constexpr size_t kGroups = CpuSet().size() / kGroupSize;

/// The records that `query(buffer, bytes)` gives, which tell their own sizes.
template <class Record, class Query>
std::vector<Record> records_of(const Query& query) {
  DWORD bytes = 0;
  query(nullptr, bytes);
  std::vector<std::byte> buffer(bytes + sizeof(Record));
  std::vector<Record> records;
  if (!query(reinterpret_cast<Record*>(buffer.data()), bytes)) return records;
  for (size_t offset = 0; offset < bytes; offset += records.back().Size) {
    std::memcpy(&records.emplace_back(), &buffer[offset], sizeof(Record));
  }
  return records;
}

/// All zeros if the process is in no job.
template <class Limits>
Limits job_limits(JOBOBJECTINFOCLASS kind) {
  Limits limits{};
  return QueryInformationJobObject(nullptr, kind, &limits, sizeof(limits), nullptr) ? limits
                                                                                    : Limits{};
}

}  // namespace

/// A thread's mask covers one group. If nobody has narrowed it, the other groups are allowed too.
CpuSet allowed_cpus() {
  GROUP_AFFINITY own{};
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  if (own.Mask != 0 && std::cmp_less(std::popcount(own.Mask), GetActiveProcessorCount(own.Group)))
    return CpuSet(own.Mask) << own.Group * kGroupSize;
  CpuSet all;
  for (WORD group = 0; group < GetActiveProcessorGroupCount(); ++group) {
    all |= ~(~CpuSet() << GetActiveProcessorCount(group)) << group * kGroupSize;
  }
  return all;
}

/// Of several groups, it takes the first.
void confine(std::thread& thread, const CpuSet& cpus) {
  for (WORD group = 0; group < kGroups; ++group) {
    const GROUP_AFFINITY affinity{(cpus >> group * kGroupSize & CpuSet(~0ULL)).to_ullong(), group};
    if (affinity.Mask == 0) continue;
    SetThreadGroupAffinity(thread.native_handle(), &affinity, nullptr);
    return;
  }
}

int current_cpu() {
  PROCESSOR_NUMBER processor{};
  GetCurrentProcessorNumberEx(&processor);
  return processor.Group < kGroups ? processor.Group * kGroupSize + processor.Number : -1;
}

std::vector<Core> performance_cores(const CpuSet& cpus,
                                    std::span<const SYSTEM_CPU_SET_INFORMATION> processors) {
  std::map<std::tuple<int, int, int>, CpuSet> found;  // by node, group and core
  int fastest = 0;                                    // the highest efficiency class
  for (const SYSTEM_CPU_SET_INFORMATION& processor : processors) {
    const auto& own = processor.CpuSet;
    const size_t cpu = own.Group * kGroupSize + own.LogicalProcessorIndex;
    if (own.Group >= kGroups || !cpus[cpu] || own.EfficiencyClass < fastest) continue;
    if (std::exchange(fastest, own.EfficiencyClass) < own.EfficiencyClass) found.clear();
    found[{own.NumaNodeIndex, own.Group, own.CoreIndex}].set(cpu);
  }
  std::vector<Core> cores;
  cores.reserve(found.size());
  for (const auto& [key, own] : found) cores.push_back({std::get<0>(key), own, std::get<1>(key)});
  return cores;
}

std::vector<Core> performance_cores(const CpuSet& cpus) {
  using Record = SYSTEM_CPU_SET_INFORMATION;
  return performance_cores(cpus, records_of<Record>([](Record* buffer, DWORD& bytes) {
                             return GetSystemCpuSetInformation(buffer, bytes, &bytes, nullptr, 0);
                           }));
}

int64_t cpu_quota() {
  constexpr DWORD kCapped =
      JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  constexpr int64_t kWholeMachine = 10000;
  const auto rate =
      job_limits<JOBOBJECT_CPU_RATE_CONTROL_INFORMATION>(JobObjectCpuRateControlInformation);
  if ((rate.ControlFlags & kCapped) != kCapped) return INT32_MAX;
  return ceil_div(int64_t{rate.CpuRate} * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS),
                  kWholeMachine);
}

int64_t available_memory() {
  MEMORYSTATUSEX memory{.dwLength = sizeof(memory)};
  GlobalMemoryStatusEx(&memory);
  // The first includes cached files. The second is what the process can still commit.
  auto bytes = static_cast<int64_t>(std::min(memory.ullAvailPhys, memory.ullAvailPageFile));
  const auto job =
      job_limits<JOBOBJECT_EXTENDED_LIMIT_INFORMATION>(JobObjectExtendedLimitInformation);
  if (PROCESS_MEMORY_COUNTERS own{};
      (job.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_JOB_MEMORY) != 0 &&
      GetProcessMemoryInfo(GetCurrentProcess(), &own, sizeof(own))) {
    bytes = std::min(bytes, static_cast<int64_t>(job.JobMemoryLimit - own.PagefileUsage));
  }
  return std::max<int64_t>(bytes, 0);
}

/// Processor 0, whose caches come first, is a performance core.
int64_t core_cache_bytes() {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  static const std::vector caches = records_of<Record>([](Record* buffer, DWORD& bytes) {
    return GetLogicalProcessorInformationEx(RelationCache, buffer, &bytes);
  });
  const auto second = std::ranges::find(caches, 2, [](auto& each) { return each.Cache.Level; });
  return second == caches.end() ? kUsualCacheBytes : second->Cache.CacheSize;
}

ArmFeatures arm_features() { return {}; }

/// Windows makes room for the registers when a thread first uses them. Wine does not.
bool request_amx() {
  constexpr int kTileData = 18;
  return (GetEnabledXStateFeatures() >> kTileData & 1) != 0;
}

}  // namespace foveal::os
