#include <gtest/gtest.h>

#include "core/os/mapping.hpp"
#include "core/os/windows/machine.hpp"
#include "foveal/engine.h"

namespace foveal::os {
namespace {

using Processors = std::vector<SYSTEM_CPU_SET_INFORMATION>;

void add_cores(Processors& processors, WORD group, int cores, int threads, BYTE efficiency) {
  for (int core = 0; core < cores; ++core) {
    const auto first = static_cast<BYTE>(
        std::ranges::count(processors, group, [](auto& each) { return each.CpuSet.Group; }));
    for (int thread = 0; thread < threads; ++thread) {
      auto& own = processors.emplace_back().CpuSet;
      own.Group = group;
      own.LogicalProcessorIndex = first + thread;
      own.CoreIndex = first;
      own.EfficiencyClass = efficiency;
    }
  }
}

TEST(Windows, FindsTheCoresOfEveryProcessorGroup) {
  Processors processors;  // as a Threadripper 7995WX
  for (WORD group = 0; group < 3; ++group) add_cores(processors, group, 32, 2, 0);
  const std::vector<Core> cores = performance_cores(~CpuSet(), processors);
  ASSERT_EQ(cores.size(), 96);
  EXPECT_EQ(cores[65].group, 2);
  EXPECT_EQ(cores[65].cpus, CpuSet(3) << 130);
}

TEST(Windows, LeavesOutEfficiencyCoresUnlessAlone) {
  Processors processors;
  add_cores(processors, 0, 4, 1, 0);
  add_cores(processors, 0, 2, 2, 1);
  add_cores(processors, 0, 4, 1, 0);
  EXPECT_EQ(performance_cores(~CpuSet(), processors).size(), 2);
  EXPECT_EQ(performance_cores(0xf07, processors).size(), 7);
}

TEST(Windows, DescribesThisMachine) {
  EXPECT_EQ(allowed_cpus().count(), GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
  EXPECT_TRUE(allowed_cpus()[current_cpu()]);
  EXPECT_FALSE(performance_cores(allowed_cpus()).empty());
  EXPECT_GT(available_memory(), 0);
  EXPECT_GE(core_cache_bytes(), 256 << 10);
}

TEST(Windows, ChargesOnlyForWhatIsCommitted) {
  Mapping memory = Mapping::reserve(1 << 30);
  memory.commit(100);
  MEMORY_BASIC_INFORMATION first{};
  VirtualQuery(memory.data(), &first, sizeof(first));
  EXPECT_EQ(first.State, MEM_COMMIT);
  EXPECT_LE(first.RegionSize, kHugePage);
}

TEST(Windows, RefusesAPathInTheAnsiCodePage) {
  foveal_engine* engine = nullptr;
  EXPECT_EQ(foveal_engine_create("caf\xe9.gguf", nullptr, &engine), FOVEAL_BAD_FILE);
  EXPECT_TRUE(std::string_view(foveal_last_error()).ends_with("is not in UTF-8"));
}

}  // namespace
}  // namespace foveal::os
