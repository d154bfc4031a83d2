#include "core/os/machine.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace foveal::os {
namespace {

/// A made-up /sys and /proc.
class Machine : public testing::Test {
 protected:
  void SetUp() override {
#ifndef __linux__
    GTEST_SKIP() << "only Linux describes the machine in files";
#endif
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root / path).parent_path());
    std::ofstream(root / path) << text << '\n';
  }
  void describe_cpu(int cpu, const std::string& file, const std::string& text) const {
    write("sys/devices/system/cpu/cpu" + std::to_string(cpu) + "/" + file, text);
  }

  const std::filesystem::path root = testing::TempDir() + "foveal" + std::to_string(getpid());
  const std::vector<int> eight{0, 1, 2, 3, 4, 5, 6, 7};
};

TEST_F(Machine, FollowsAffinity) { EXPECT_EQ(usable_cores(std::span(eight).first(4), root), 4); }

TEST_F(Machine, CountsSiblingsOnce) {
  for (const int cpu : eight)
    describe_cpu(cpu, "topology/thread_siblings_list", std::to_string(cpu / 2));
  EXPECT_EQ(usable_cores(eight, root), 4);
}

TEST_F(Machine, LeavesOutIntelEfficiencyCoresUnlessAlone) {
  write("sys/devices/cpu_atom/cpus", "2-6,7");
  EXPECT_EQ(usable_cores(eight, root), 2);
  EXPECT_EQ(usable_cores(std::span(eight).last(3), root), 3);
}

TEST_F(Machine, LeavesOutLittleArmCores) {
  for (const int cpu : eight)
    describe_cpu(cpu, "cpu_capacity", cpu < 4 ? "400" : cpu < 7 ? "870" : "1024");
  EXPECT_EQ(usable_cores(eight, root), 4);
}

TEST_F(Machine, FollowsTheLimitsOfAParentCgroup) {
  write("proc/self/cgroup", "0::/pod/container");
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB");
  write("sys/fs/cgroup/pod/container/cpu.max", "max 100000");
  write("sys/fs/cgroup/pod/cpu.max", "400000 100000");
  write("sys/fs/cgroup/pod/memory.max", "5000");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1000\nfile 3000");
  EXPECT_EQ(usable_cores(eight, root), 4);
  EXPECT_EQ(available_memory(root), 4000);
}

TEST_F(Machine, FollowsAVersionOneQuota) {
  write("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  EXPECT_EQ(usable_cores(eight, root), 4);
}

}  // namespace
}  // namespace foveal::os
