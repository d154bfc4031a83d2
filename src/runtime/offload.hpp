// Activations that cross between a GPU and the CPU. A step never holds both at once, so that no two
// threads can wait for each other.
#pragma once

#include "runtime/forward.hpp"

namespace foveal::engine {

/// A copy of rows of the host's arena, which lasts for the whole pass.
Tensor take_over(const Forward& device, const Tensor& rows);

/// out += the experts of x that the logits choose.
using AddExperts = std::function<void(const Forward& forward, const Tensor& x, const Tensor& logits,
                                      const Tensor& out)>;
/// Runs on the host, for tensors of the device.
AddExperts offloaded(AddExperts add_experts);

}  // namespace foveal::engine
