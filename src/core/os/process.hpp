#pragma once

#include <unistd.h>

#include <cstdint>

namespace foveal::os {

inline int64_t process_id() { return getpid(); }

}  // namespace foveal::os
