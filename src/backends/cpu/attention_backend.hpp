#pragma once

#include "core/attention_backend.hpp"

namespace foveal::cpu {

/// Plans have tasks for the CPU's threads. Other devices divide a plan's requests as they run it.
class ThreadedBackend : public AttentionBackend {
 public:
  virtual Tiling tiling(const Heads& heads) const = 0;
  virtual size_t workspace_bytes(const Plan& plan) const = 0;
};

FOVEAL_INTERNAL ThreadedBackend& attention_backend();

}  // namespace foveal::cpu
