#pragma once

#include "core/attention_backend.hpp"

namespace foveal::webgpu {

/// Opens the device.
DeviceBackend& backend();

}  // namespace foveal::webgpu
