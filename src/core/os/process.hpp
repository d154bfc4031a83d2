#pragma once

#include <cstdint>

#include "foveal/export.h"

namespace foveal::os {

FOVEAL_INTERNAL int64_t process_id();

/// Registers a function to run in the child after each fork.
FOVEAL_INTERNAL void on_fork_in_child(void (*handler)());

}  // namespace foveal::os
