#include "core/os/machine.hpp"

#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __linux__
#include <sched.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <fstream>
#include <numeric>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <thread>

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

/// Is `cpu` in a list such as "0-3,8"?
bool lists_cpu(const std::string& list, int cpu) {
  std::istringstream ranges(list);
  for (int first = 0; ranges >> first; ranges.ignore()) {
    int last = first;
    if (ranges.peek() == '-') ranges.ignore() >> last;
    if (first <= cpu && cpu <= last) return true;
  }
  return false;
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

int64_t performance_cores(std::span<const int> cpus, const fs::path& root) {
  // Intel lists its efficiency cores; Arm gives each core a capacity.
  const std::string efficient =
      read_word<std::string>(root / "sys/devices/cpu_atom/cpus").value_or("");
  std::set<std::pair<int64_t, std::string>> cores;  // capacity, and the CPUs that share the core
  for (const int cpu : cpus) {
    const std::string name = "cpu" + std::to_string(cpu);
    const fs::path folder = root / "sys/devices/system/cpu" / name;
    cores.emplace(
        lists_cpu(efficient, cpu) ? 1 : read_word<int64_t>(folder / "cpu_capacity").value_or(1024),
        read_word<std::string>(folder / "topology/thread_siblings_list").value_or(name));
  }
  return std::ranges::count_if(
      cores, [&](const auto& core) { return 3 * core.first > 2 * cores.rbegin()->first; });
}

/// A named setting of macOS, or 0.
int64_t system_setting([[maybe_unused]] const char* name) {
  int64_t value = 0;
#ifdef __APPLE__
  size_t size = sizeof(value);
  sysctlbyname(name, &value, &size, nullptr, 0);
#endif
  return value;
}

}  // namespace

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
    }
    return cpus;
  }
#endif
  cpus.resize(std::thread::hardware_concurrency());
  std::iota(cpus.begin(), cpus.end(), 0);
  return cpus;
}

int usable_cores(std::span<const int> cpus, const fs::path& root) {
  int64_t cores = system_setting("hw.perflevel0.physicalcpu");
  if (cores == 0) cores = performance_cores(cpus, root);
  return static_cast<int>(std::clamp<int64_t>(cores, 1, cpu_quota(root)));
}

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

int64_t core_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return int64_t{1} << 20;
}

bool has_arm_byte_dot() {
#if defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return system_setting("hw.optional.arm.FEAT_DotProd") != 0;
#endif
}

bool has_arm_bfloat16() {
#if defined(__linux__) && defined(__aarch64__)
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return system_setting("hw.optional.arm.FEAT_BF16") != 0;
#endif
}

bool request_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

void on_fork_in_child(void (*handler)()) { pthread_atfork(nullptr, nullptr, handler); }

}  // namespace foveal::os
