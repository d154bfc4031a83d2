#include "backends/cuda/model/moves.hpp"

#include "backends/cuda/arguments.hpp"

namespace foveal::cuda {

View token_view(const Tensor& tensor) {
  return view_of(Rows(insert_axis(gpu::with_heads(tensor), 0), false));
}

void move_rows(Queue& queue, const gpu::Move& move) {
  const HeadPart& from = move.from;
  if (from.x.rank == 0 || count_elements(from.x) == 0) return;
  const auto indices = [](const Tensor* places) {
    return places ? static_cast<const int64_t*>(places->data) : nullptr;
  };
  const Tensor* places = move.scatter ? move.scatter : move.gather;
  const bool normalizes = from.norm != nullptr && *from.norm;
  queue.add_move(
      {.from = token_view(from.x),
       .to = token_view(move.to),
       .gate = move.gate.data ? token_view(move.gate) : View{},
       .gather = indices(move.gather),
       .scatter = indices(move.scatter),
       .gain = normalizes ? floats_of(from.norm->gain, 0) : nullptr,
       .bias = normalizes ? static_cast<const float*>(from.norm->bias.data) : nullptr,
       .rotations = from.rotations ? floats_of(*from.rotations, move.first_rotation) : nullptr,
       .tokens = static_cast<int>((places ? *places : move.to).shape[0]),
       .heads = static_cast<int>(move.to.rank == 2 ? 1 : move.to.shape[1]),
       .rotary_size = from.rotations ? static_cast<int>(from.rotations->shape[1]) : 0,
       .interleaved = from.interleaved,
       .epsilon = normalizes ? from.norm->epsilon : 0,
       .factor = move.factor,
       .kept = move.kept,
       .least = move.bounds.least,
       .most = move.bounds.most,
       .activation = move.activation},
      move.independent);
}

}  // namespace foveal::cuda
