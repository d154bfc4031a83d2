#include <gtest/gtest.h>

#include <fstream>

#include "core/os/linux/machine.hpp"
#include "support/files.hpp"

namespace foveal::os {
namespace {

/// A made-up /sys and /proc.
class Machine : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << '\n';
  }
  void describe_cpu(int cpu, const std::string& file, const std::string& text) const {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/" + file, text);
  }

  const std::filesystem::path root = test::temporary_path("root");
  const CpuSet eight = 0xff;
};

TEST_F(Machine, FollowsAffinity) { EXPECT_EQ(performance_cores(0x0f, root).size(), 4); }

TEST_F(Machine, CountsSiblingsOnce) {
  for (int cpu = 0; cpu < 8; ++cpu)
    describe_cpu(cpu, "topology/thread_siblings_list", std::to_string(cpu / 2));
  EXPECT_EQ(performance_cores(eight, root).size(), 4);
}

TEST_F(Machine, LeavesOutIntelEfficiencyCoresUnlessAlone) {
  write("sys/devices/cpu_atom/cpus", "2-6,7");
  EXPECT_EQ(performance_cores(eight, root).size(), 2);
  EXPECT_EQ(performance_cores(0xe0, root).size(), 3);
}

TEST_F(Machine, LeavesOutLittleArmCores) {
  for (int cpu = 0; cpu < 8; ++cpu)
    describe_cpu(cpu, "cpu_capacity", cpu < 4 ? "400" : cpu < 7 ? "870" : "1024");
  EXPECT_EQ(performance_cores(eight, root).size(), 4);
}

TEST_F(Machine, OrdersCoresByNode) {
  // As on many servers of two sockets: CPUs alternate between them, and siblings come last.
  write("sys/devices/system/node/online", "0,2");
  write("sys/devices/system/node/node0/cpulist", "0,2,4,6");
  write("sys/devices/system/node/node2/cpulist", "1,3,5,7");
  for (int cpu = 0; cpu < 8; ++cpu) {
    describe_cpu(cpu, "topology/thread_siblings_list",
                 std::to_string(cpu % 4) + "," + std::to_string(cpu % 4 + 4));
  }
  std::vector<std::pair<int, CpuSet>> found;
  for (const Core& core : performance_cores(0x7f, root)) found.emplace_back(core.node, core.cpus);
  EXPECT_EQ(found, (decltype(found){{0, 0x11}, {0, 0x44}, {2, 0x22}, {2, 0x08}}));
}

TEST_F(Machine, FollowsTheLimitsOfAParentCgroup) {
  write("proc/self/cgroup", "0::/pod/container");
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  write("sys/fs/cgroup/pod/cpu.max", "400000 100000");
  write("sys/fs/cgroup/pod/memory.max", "5000");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000");
  EXPECT_EQ(cpu_quota(root), 4);
  EXPECT_EQ(available_memory(root), 4000);
}

TEST_F(Machine, FollowsAVersionOneQuota) {
  write("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cpu_quota(root), 4);
}

}  // namespace
}  // namespace foveal::os
