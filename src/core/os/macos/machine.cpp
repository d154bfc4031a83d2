#include "core/os/machine.hpp"

#include <mach/mach.h>
#include <sys/sysctl.h>

#include <algorithm>
#include <array>
#include <string>

namespace foveal::os {
namespace {

/// 0 if there is none of that name. Some have 32 bits, which fill the low half.
int64_t setting(const std::string& name) {
  int64_t value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name.c_str(), &value, &size, nullptr, 0) == 0 ? value : 0;
}

bool is_for_efficiency(const std::string& level) {
  std::array<char, 64> name{};
  size_t size = name.size() - 1;
  sysctlbyname((level + ".name").c_str(), name.data(), &size, nullptr, 0);
  return std::string_view(name.data()) == "Efficiency";
}

}  // namespace

// macOS has no affinity: it puts busy threads on the fastest cores that are free.
CpuSet allowed_cpus() { return ~(~CpuSet() << std::thread::hardware_concurrency()); }
void confine(std::thread& /*thread*/, const CpuSet& /*cpus*/) {}
int current_cpu() { return -1; }

/// Level 0 is the fastest, but not always the only fast one: an M5 Max has 6 cores that are named
/// Super and 12 that are named Performance.
std::vector<Core> performance_cores(const CpuSet& cpus) {
  int64_t count = 0;
  for (int64_t index = 0; index < setting("hw.nperflevels"); ++index) {
    const std::string level = "hw.perflevel" + std::to_string(index);
    if (!is_for_efficiency(level)) count += setting(level + ".physicalcpu");
  }
  return std::vector(count > 0 ? count : setting("hw.physicalcpu"), Core{0, cpus});
}

int64_t cpu_quota() { return INT32_MAX; }

/// Free pages, cached files and purgeable memory. Any other page, even an inactive one, would have
/// to be compressed or swapped.
int64_t available_memory() {
  vm_statistics64_data_t pages{};
  mach_msg_type_number_t size = HOST_VM_INFO64_COUNT;
  const mach_port_t host = mach_host_self();
  const kern_return_t status =
      host_statistics64(host, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &size);
  mach_port_deallocate(mach_task_self(), host);
  if (status != KERN_SUCCESS) return setting("hw.memsize");
  // Pages that were read ahead count both as free and as files'.
  const int64_t count = int64_t{pages.free_count} - pages.speculative_count +
                        pages.external_page_count + pages.purgeable_count;
  return count * static_cast<int64_t>(vm_kernel_page_size);
}

/// A cluster of cores shares one. hw.l2cachesize is that of the slowest.
int64_t core_cache_bytes() {
  const int64_t cores = setting("hw.perflevel0.cpusperl2");
  return cores > 0 ? setting("hw.perflevel0.l2cachesize") / cores : kUsualCacheBytes;
}

ArmFeatures arm_features() {
  return {.dotprod = setting("hw.optional.arm.FEAT_DotProd") != 0,
          .bf16 = setting("hw.optional.arm.FEAT_BF16") != 0,
          .i8mm = setting("hw.optional.arm.FEAT_I8MM") != 0};
}

bool request_amx() { return false; }

}  // namespace foveal::os
