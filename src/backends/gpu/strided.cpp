#include "backends/gpu/strided.hpp"

#include <algorithm>
#include <cstring>

namespace foveal::gpu {

std::array<Tensor, 2> coalesce(const Tensor& a, const Tensor& b) {
  std::array pair{a, b};
  int rank = 0;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] == 1) continue;
    const bool joins = rank > 0 && std::ranges::all_of(pair, [&](const Tensor& each) {
                         return each.strides[rank - 1] == each.shape[axis] * each.strides[axis];
                       });
    rank += joins ? 0 : 1;
    for (Tensor& each : pair) {
      each.shape[rank - 1] = each.shape[axis] * (joins ? each.shape[rank - 1] : 1);
      each.strides[rank - 1] = each.strides[axis];
    }
  }
  for (Tensor& each : pair) {
    each.rank = std::max(rank, 1);
    if (rank == 0) each.shape[0] = each.strides[0] = 1;
  }
  return pair;
}

bool contiguous(const Tensor& tensor) {
  const Tensor flat = coalesce(tensor, tensor)[0];
  return flat.rank == 1 && flat.strides[0] == 1;
}

void copy_on_host(const Tensor& given_from, const Tensor& given_to) {
  const auto [from, to] = coalesce(given_from, given_to);
  const int64_t size = size_of(to.dtype);
  const int64_t count = to.shape[to.rank - 1];
  for (int64_t index = 0; index < count_indices(to, to.rank - 1); ++index) {
    const Row source = row_of(from, index);
    const Row row = row_of(to, index);
    const int64_t run = source.contiguous() && row.contiguous() ? count : 1;
    for (int64_t done = 0; done < count; done += run) {
      std::memcpy(row.from(done).data, source.from(done).data, run * size);
    }
  }
}

}  // namespace foveal::gpu
