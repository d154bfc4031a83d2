#pragma once

#include "core/device_backend.hpp"

namespace foveal::webgpu {

/// Opens the device.
DeviceBackend& backend();

}  // namespace foveal::webgpu
