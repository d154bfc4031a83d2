#pragma once

#include "backends/cuda/model/kernels.hpp"
#include "backends/cuda/model/queue.hpp"

namespace foveal::cuda {

/// Rows of [tokens, heads, size], or of [tokens, size].
struct Move {
  HeadPart from;
  Tensor to;
  const Tensor* gather = nullptr;
  const Tensor* scatter = nullptr;
  int64_t first_rotation = 0;
  bool adds = false;
};
void move_rows(Queue& queue, const Move& move);

/// [tokens, heads, size] or [tokens, size], as kernels take it.
View token_view(const Tensor& tensor);

}  // namespace foveal::cuda
