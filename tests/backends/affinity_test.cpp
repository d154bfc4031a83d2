#include "backends/cpu/affinity.hpp"

#include <gtest/gtest.h>

#include <random>

namespace foveal::cpu {
namespace {

/// Nodes of so many cores, each with one CPU.
std::vector<os::Core> machine(std::initializer_list<int> sizes) {
  std::vector<os::Core> cores;
  for (int node = 0; const int size : sizes) {
    for (int core = 0; core < size; ++core) cores.push_back({node, os::CpuSet().set(cores.size())});
    ++node;
  }
  return cores;
}

const os::CpuSet kAll = ~os::CpuSet();

TEST(Affinity, EachCoreHasOneThreadWhereverTheCallerGoes) {
  Affinity affinity(machine({64, 64}), kAll, 128);
  std::mt19937 random(1);
  for (int move = 0; move < 100; ++move) {
    const Affinity before = affinity;
    const int cpu = static_cast<int>(random() % 128);
    const int moved = affinity.follow_caller(cpu);
    EXPECT_EQ(affinity.share(0), cpu);
    os::CpuSet taken = affinity.cpus(0);
    for (int thread = 1; thread < 128; ++thread) {
      EXPECT_EQ(affinity.cpus(thread), os::CpuSet().set(affinity.share(thread)));
      EXPECT_EQ(affinity.cpus(thread) != before.cpus(thread), thread == moved);
      taken |= affinity.cpus(thread);
    }
    EXPECT_EQ(taken.count(), 128);
  }
}

TEST(Affinity, FewerThreadsSpreadOverNodesAndRoamWithinThem) {
  Affinity affinity(machine({8, 4}), kAll, 6);
  ASSERT_EQ(affinity.nodes().size(), 2);
  EXPECT_EQ(affinity.nodes()[0].of(30, 6).end, 20);
  EXPECT_EQ(affinity.nodes()[1].of(30, 6).begin, 20);
  for (int thread = 0; thread < 6; ++thread)
    EXPECT_EQ(affinity.cpus(thread), thread < 4 ? 0xff : 0xf00);
  EXPECT_EQ(affinity.follow_caller(7), 0);
  EXPECT_EQ(affinity.follow_caller(11), 4);
  EXPECT_EQ(affinity.cpus(4), 0xff);
}

TEST(Affinity, OneNodeWithCoresToSpareOrTooFewPinsNothing) {
  for (const int threads : {3, 9}) {
    Affinity affinity(machine({8}), kAll, threads);
    EXPECT_EQ(affinity.follow_caller(5), 0);
    for (int thread = 0; thread < threads; ++thread) EXPECT_EQ(affinity.cpus(thread), kAll);
  }
}

TEST(Affinity, NoPlaceSpansProcessorGroups) {
  std::vector<os::Core> cores = machine({8});
  for (int core = 4; core < 8; ++core) cores[core].group = 1;
  const Affinity affinity(cores, kAll, 6);
  EXPECT_EQ(affinity.nodes().size(), 1);
  for (int thread = 0; thread < 6; ++thread)
    EXPECT_EQ(affinity.cpus(thread), thread < 3 ? 0x0f : 0xf0);
}

TEST(Affinity, ACallerOnAnEfficiencyCoreMovesNoWorker) {
  EXPECT_EQ(Affinity(machine({4}), kAll, 4).follow_caller(9), 0);
}

}  // namespace
}  // namespace foveal::cpu
