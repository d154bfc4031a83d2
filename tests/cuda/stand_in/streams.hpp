#pragma once

#include <cstdint>
#include <functional>

namespace foveal::cuda {

/// Runs at once or, while this thread captures a graph, at each replay of it.
void submit(const std::function<void()>& work);

int64_t count_replays();

}  // namespace foveal::cuda
