#pragma once

#include "backends/cuda/model/kernels.hpp"
#include "backends/cuda/model/queue.hpp"
#include "backends/gpu/move.hpp"

namespace foveal::cuda {

void move_rows(Queue& queue, const gpu::Move& move);

/// [tokens, heads, size] or [tokens, size], as kernels take it.
View token_view(const Tensor& tensor);

}  // namespace foveal::cuda
