// Each family of models is one short file that builds a Network from a checkpoint.
#pragma once

#include "model/block.hpp"
#include "model/layer_group.hpp"
#include "model/loader.hpp"

namespace foveal {

struct Network {
  int64_t context = 0;
  std::shared_ptr<Weights> embedding;
  float embedding_scale = 1;
  std::vector<std::unique_ptr<LayerGroup>> groups;
  std::vector<std::unique_ptr<Block>> blocks;
  Norm final_norm;
  std::shared_ptr<Weights> head;  // may be the embedding
  double logit_cap = 0;           // 0 means none
};

using Architecture = Network (*)(const Config& config, Loader& loader);

/// The one that the config's model_type names. Refuses a kind of quantization that it cannot read.
Architecture find_architecture(const Config& config);

Network build_llama(const Config& config, Loader& loader);
Network build_mistral(const Config& config, Loader& loader);
Network build_qwen(const Config& config, Loader& loader);
Network build_qwen3_5(const Config& config, Loader& loader);
Network build_gemma2(const Config& config, Loader& loader);
Network build_gemma3(const Config& config, Loader& loader);
Network build_gemma4(const Config& config, Loader& loader);
Network build_gpt_oss(const Config& config, Loader& loader);
Network build_deepseek(const Config& config, Loader& loader);

}  // namespace foveal
