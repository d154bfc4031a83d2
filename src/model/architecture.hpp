// Each architecture is one short file that builds a Network from a checkpoint.
#pragma once

#include "model/block.hpp"

namespace foveal {

/// Bounds every size in a config, so that no product of three can overflow.
inline constexpr int64_t kMaxModelSize = int64_t{1} << 20;

struct Network {
  int64_t context = 0;
  std::shared_ptr<Weights> embedding;
  std::vector<std::unique_ptr<Block>> blocks;
  Norm final_norm;
  std::shared_ptr<Weights> head;  // may be the embedding
};

using Architecture = Network (*)(const Config& config, Loader& loader);

/// The one that the config's model_type names.
Architecture find_architecture(const Config& config);

Network build_llama(const Config& config, Loader& loader);

}  // namespace foveal
