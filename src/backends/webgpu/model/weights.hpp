#pragma once

#include <map>

#include "backends/gpu/weight_layout.hpp"
#include "backends/webgpu/launch.hpp"

namespace foveal::webgpu {

/// As many outputs of one projection as fit in a binding.
struct Band {
  gpu::WeightLayout layout;
  size_t part;
  int64_t first_output;  // of the GEMM
  Array buffer;          // int32, which it shares with other bands
  int64_t first_vector;
  int64_t grid_vector;  // a buffer has one copy of each grid that its bands use
};

struct DeviceWeights : Weights {
  using Weights::Weights;

  Gate gate;
  std::vector<Band> bands;
};

inline const DeviceWeights& on_device(const Weights& weights) {
  return static_cast<const DeviceWeights&>(weights);
}

/// Lays weights one after another in large buffers, so that one dispatch reaches many experts.
class WeightPacker {
 public:
  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate);

 private:
  void place(Band& band);

  Array buffer_;
  std::map<const uint32_t*, int64_t> grid_vectors_;  // in that buffer
  int64_t used_ = 0;                                 // vectors
  int64_t total_bytes_ = 0;
};

/// Declares what weights.wgsl needs to read the band, or any other of its buffer and layout.
void bind_weights(Launch& launch, const Band& band);

}  // namespace foveal::webgpu
