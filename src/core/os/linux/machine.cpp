#include "core/os/linux/machine.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "core/arithmetic.hpp"

namespace foveal::os {
namespace {

namespace fs = std::filesystem;

/// The word at `index` of a file, if it is there and is a T.
template <class T>
std::optional<T> read_word(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  T word{};
  for (int skipped = 0; skipped <= index; ++skipped) file >> word;
  return file ? std::optional(word) : std::nullopt;
}

/// The number after `key` in a file of "key number" lines.
std::optional<int64_t> read_entry(const fs::path& path, std::string_view key) {
  std::ifstream file(path);
  int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> number) return number;
  }
  return std::nullopt;
}

/// A file that holds a list such as "0-3,8". Empty if there is none.
CpuSet read_list(const fs::path& path) {
  std::ifstream file(path);
  CpuSet listed;
  for (size_t first = 0; file >> first; file.ignore()) {
    size_t last = first;
    if (file.peek() == '-') file.ignore() >> last;
    for (; first <= std::min(last, listed.size() - 1); ++first) listed.set(first);
  }
  return listed;
}

/// The folders of this process's cgroup and all its ancestors, in version 1 and version 2.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string group;
  while (getline(file, id, ':') && getline(file, controllers, ':') && getline(file, group)) {
    const bool listed = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!listed && !controllers.empty()) continue;
    folders.push_back(root / "sys/fs/cgroup" / controllers);
    for (const fs::path& name : fs::path(group).relative_path()) {
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

}  // namespace

int64_t cpu_quota(const fs::path& root) {
  int64_t cores = INT32_MAX;
  const auto limit = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota && period && *quota > 0 && *period > 0) {
      cores = std::min(cores, ceil_div(*quota, *period));
    }
  };
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    limit(read_word<int64_t>(folder / "cpu.max"), read_word<int64_t>(folder / "cpu.max", 1));
    limit(read_word<int64_t>(folder / "cpu.cfs_quota_us"),
          read_word<int64_t>(folder / "cpu.cfs_period_us"));
  }
  return cores;
}

int64_t cpu_quota() { return cpu_quota("/"); }

CpuSet allowed_cpus() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return std::bit_cast<CpuSet>(mask);
  return ~(~CpuSet() << std::thread::hardware_concurrency());
}

void confine(std::thread& thread, const CpuSet& cpus) {
  const auto mask = std::bit_cast<cpu_set_t>(cpus);
  pthread_setaffinity_np(thread.native_handle(), sizeof(mask), &mask);
}

int current_cpu() {
  const int cpu = sched_getcpu();
  return cpu < CPU_SETSIZE ? cpu : -1;
}

std::vector<Core> performance_cores(const CpuSet& cpus, const fs::path& root) {
  const fs::path system = root / "sys/devices/system";
  std::map<int, CpuSet> nodes;
  const CpuSet online = read_list(system / "node/online");
  for (int node = 0; node < std::ssize(online); ++node) {
    if (online[node])
      nodes[node] = read_list(system / ("node/node" + std::to_string(node)) / "cpulist");
  }
  // Intel lists its efficiency cores; Arm gives each core a capacity.
  const CpuSet efficient = read_list(root / "sys/devices/cpu_atom/cpus");
  std::map<std::tuple<int, int, int64_t>, CpuSet> found;  // by node, first sibling and capacity
  int64_t most = 0;
  for (int cpu = 0; cpu < std::ssize(cpus); ++cpu) {
    if (!cpus[cpu]) continue;
    const fs::path folder = system / ("cpu/cpu" + std::to_string(cpu));
    const auto node =
        std::ranges::find_if(nodes, [&](const auto& each) { return each.second[cpu]; });
    const int64_t capacity =
        efficient[cpu] ? 1 : read_word<int64_t>(folder / "cpu_capacity").value_or(1024);
    const int sibling = read_word<int>(folder / "topology/thread_siblings_list").value_or(cpu);
    found[{node == nodes.end() ? 0 : node->first, sibling, capacity}].set(cpu);
    most = std::max(most, capacity);
  }
  std::vector<Core> cores;
  for (const auto& [key, own] : found) {
    if (3 * std::get<2>(key) > 2 * most) cores.push_back({std::get<0>(key), own});
  }
  return cores;
}

std::vector<Core> performance_cores(const CpuSet& cpus) { return performance_cores(cpus, "/"); }

int64_t available_memory(const fs::path& root) {
  const auto kibibytes = read_entry(root / "proc/meminfo", "MemAvailable:");
  int64_t bytes = kibibytes ? *kibibytes * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    // File pages count as free: the kernel drops them under pressure.
    for (const auto& [file, entry] :
         {std::pair{"memory.max", "anon"}, std::pair{"memory.limit_in_bytes", "total_rss"}}) {
      if (const auto limit = read_word<int64_t>(folder / file)) {
        bytes = std::min(bytes, *limit - read_entry(folder / "memory.stat", entry).value_or(0));
      }
    }
  }
  for (const auto& [resource, entry] :
       {std::pair{RLIMIT_DATA, "VmData:"}, std::pair{RLIMIT_AS, "VmSize:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    const int64_t used = 1024 * read_entry(root / "proc/self/status", entry).value_or(0);
    bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - used);
  }
  return std::max<int64_t>(bytes, 0);
}

int64_t available_memory() { return available_memory("/"); }

int64_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return kUsualCacheBytes;
}

ArmFeatures arm_features() {
#ifdef __aarch64__
  // Older C libraries have no names for the last two.
  return {.dotprod = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0,
          .bf16 = (getauxval(AT_HWCAP2) & 1 << 14) != 0,
          .i8mm = (getauxval(AT_HWCAP2) & 1 << 13) != 0};
#else
  return {};
#endif
}

bool request_amx() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace foveal::os
