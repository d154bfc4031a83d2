#pragma once

#include "core/attention_backend.hpp"

namespace foveal {

/// Turns the requests of each pass into a balanced list of tasks.
/// `heads_adjacent` says that the cache keeps the KV heads of a token side by side.
FOVEAL_INTERNAL void divide_work(Plan& plan, const Tiling& tiling, const Schedule& schedule,
                                 bool heads_adjacent);

}  // namespace foveal
