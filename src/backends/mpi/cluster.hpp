#pragma once

#include <memory>

#include "core/cluster.hpp"

namespace foveal::mpi {

/// The ranks that the launcher started. A process can join only once.
std::unique_ptr<Cluster> join();

}  // namespace foveal::mpi
