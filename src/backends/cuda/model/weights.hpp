#pragma once

#include <map>

#include "backends/cuda/model/kernels.hpp"
#include "backends/cuda/model/queue.hpp"

namespace foveal::cuda {

using Members = std::span<const std::shared_ptr<Weights>>;
/// The device's copy of each, which all matrices share.
using Grids = std::map<const uint32_t*, std::shared_ptr<void>>;

class DeviceWeights : public Weights {
 public:
  DeviceWeights(Queue& queue, Grids& grids, std::span<const Projection> projections, Gate gate);

  struct Table {
    std::shared_ptr<void> matrices;  // [part][member], on the device
    bool mixed = false;              // some member differs from the first in a format
  };
  /// For a list that begins with these weights.
  const Table& table_of(Queue& queue, Members members) const;

  Gate gate;
  std::vector<Matrix> parts;

 private:
  std::vector<std::shared_ptr<void>> memory_;
  mutable std::map<size_t, Table> tables_;  // by the number of members
};

inline const DeviceWeights& on_device(const Weights& weights) {
  return static_cast<const DeviceWeights&>(weights);
}

}  // namespace foveal::cuda
