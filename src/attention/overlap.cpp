#include "attention/checks.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/arithmetic.hpp"
#include "core/tensor.hpp"

namespace foveal {

bool overlap(const Tensor& a, const Tensor& b) {
  if (count_elements(a) == 0 || count_elements(b) == 0) return false;
  if (a.device != b.device || (a.device == Device::kWebGpu && a.data != b.data)) return false;
  if (extent_of(a).intersect(extent_of(b)).empty()) return false;
  // Slices of one array, such as the keys and values of a stacked cache, take turns in memory.
  for (int axis = 0; axis < a.rank; ++axis) {
    const int64_t period = std::abs(a.strides[axis]) * size_of(a.dtype);
    if (period == 0) continue;
    const Range first = extent_of(a, period);
    const Range second = extent_of(b, period);
    const int64_t gap = ((second.begin - first.begin) % period + period) % period;
    if (gap >= first.size() && gap + second.size() <= period) return false;
  }
  return true;
}

bool overlaps_itself(const Tensor& tensor) {
  if (count_elements(tensor) == 0) return false;
  // Each axis must step past all that the axes with strides no larger can reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const int64_t step = std::abs(tensor.strides[other]);
      if (other != axis && step <= stride) reach += step * (tensor.shape[other] - 1);
    }
    if (stride <= reach) return true;
  }
  return false;
}

}  // namespace foveal
