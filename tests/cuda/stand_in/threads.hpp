// A block's threads as fibers. Each warp runs as far as it can before the next, which shows a
// missing barrier.
#pragma once

#include <array>
#include <cstddef>
#include <functional>

#include "backends/cuda/runtime.hpp"

namespace foveal::cuda {

void run_grid(const Grid& grid, const std::function<void()>& kernel);

int thread_index();
int64_t block_index();
std::byte* shared_memory();
/// Ends the process unless these are so many aligned bytes of it.
void check_shared(const void* address, int bytes = 16);
int64_t count_launches();

void sync_block();
void sync_warp();
bool any_in_warp(bool holds);
float shuffle_xor(float value, int distance);

void start_copy(void* shared, const void* global, int bytes, bool present);
void commit_copies();
void finish_copies(size_t pending);

/// Waits for the whole warp, whose last lane calls work(), with the `own` of each lane.
void meet_in_warp(void* own, void (*work)(const std::array<void*, 32>& lanes));

template <class Lane, auto kWork>
void meet(Lane& own) {
  meet_in_warp(&own, [](const std::array<void*, 32>& lanes) {
    kWork([&](int lane) -> Lane& { return *static_cast<Lane*>(lanes[lane]); });
  });
}

}  // namespace foveal::cuda
