#pragma once

#include "core/device_backend.hpp"

namespace foveal::cuda {

DeviceBackend& backend();

/// See AttentionPlan::upload().
void upload(const Plan& plan, const Execution& execution);

}  // namespace foveal::cuda
