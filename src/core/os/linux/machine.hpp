// Linux describes the machine in files. `root` holds /sys and /proc.
#pragma once

#include <filesystem>

#include "core/os/machine.hpp"

namespace foveal::os {

std::vector<Core> performance_cores(const CpuSet& cpus, const std::filesystem::path& root);
int64_t cpu_quota(const std::filesystem::path& root);
int64_t available_memory(const std::filesystem::path& root);

}  // namespace foveal::os
