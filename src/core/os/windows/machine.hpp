#pragma once

#include <span>

#include "core/os/machine.hpp"
#include "core/os/windows/win32.hpp"

namespace foveal::os {

/// `processors` are as GetSystemCpuSetInformation describes them.
std::vector<Core> performance_cores(const CpuSet& cpus,
                                    std::span<const SYSTEM_CPU_SET_INFORMATION> processors);

}  // namespace foveal::os
