#pragma once

#include "core/device_backend.hpp"

namespace foveal::cuda {

DeviceBackend& backend();

}  // namespace foveal::cuda
