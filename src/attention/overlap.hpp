// Whether views share memory. Both may answer yes for exotic strides that in fact interleave.
#pragma once

#include "foveal/tensor.hpp"

namespace foveal {

bool overlap(const Tensor& a, const Tensor& b);
bool overlaps_itself(const Tensor& tensor);

}  // namespace foveal
