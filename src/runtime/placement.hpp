// Where and how a model is to run.
#pragma once

#include <functional>

#include "runtime/batch.hpp"

namespace foveal::engine {

/// A token sees the first `keep` tokens (attention sinks), and the latest `size - keep`.
struct Ring {
  int64_t size = kMaxPosition;
  int64_t keep = 0;
};

/// What stays on the CPU of a model that runs on a GPU.
struct Offload {
  ModelBackend* host = nullptr;  // if anything does
  int64_t blocks = 0;            // the first so many, with the embedding
  int64_t expert_blocks = 0;     // the routed experts of so many; with more, a draft head's too
};

struct Placement {
  ModelBackend& backend;
  Cluster* cluster = nullptr;  // for tensor parallelism
  DType kv_dtype = DType::kFloat32;
  Ring ring;
  int64_t context = 0;  // the most positions that a token may see
  bool deterministic = false;
  Residence residence = Residence::kCopied;
  // For whole texts.
  int64_t max_tokens = Batch::kMaxTokens;  // of a batch
  bool keeps_keys = true;                  // from one batch to the next
  bool allows_int16 = false;               // in place of floats
  Offload offload;

  Rank rank() const { return cluster ? cluster->rank() : Rank{}; }
};

/// How much of each thing to allocate, as decided from a dry run.
struct MemoryPlan {
  int64_t activation_bytes = 0;
  int64_t context = 0;
  std::vector<int64_t> pages;  // of each pool of the KV cache
  bool experts_mapped = false;
  std::optional<int64_t> shared_cache_bytes;  // if the KV cache draws on the process's budget
  int64_t host_activation_bytes = 0;          // of what is offloaded
};

/// Told of each matrix once it has been copied: its bytes in the file, and all placed so far.
using OnPlaced = std::function<void(std::span<const std::byte> stored, int64_t placed_bytes)>;

}  // namespace foveal::engine
