// Language models: token ids in, token ids out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// Applied in this order. The defaults leave the model's distribution as it is.
struct Sampling {
  double repetition_penalty = 1;  // on tokens of the prompt or the reply
  double presence_penalty = 0;    // on tokens of the reply, once
  double frequency_penalty = 0;   // and for each use
  double temperature = 1;         // 0 takes the likeliest token
  int64_t top_k = 0;              // 0 keeps all
  double top_p = 1;
  double min_p = 0;
  std::optional<uint64_t> seed;
};

struct Generation {
  std::vector<int64_t> prompt;
  Sampling sampling;
  std::optional<int64_t> max_tokens;  // default: until the context is full
  std::vector<int64_t> end_tokens;
};

enum class Finish {
  kNone,
  kStop,       // the last token is an end token
  kLength,     // max_tokens, or the context
  kNotFinite,  // the model's logits overflowed or were NaN
};

/// What one step did for one generation.
struct Progress {
  int64_t id = 0;
  int64_t prefilled = 0;  // tokens of the prompt so far
  std::optional<int64_t> token;
  Finish finish = Finish::kNone;
};

struct EngineOptions {
  std::optional<DType> kv_dtype;       // default: the type of the weights
  std::optional<int64_t> context;      // default: the model's, or what the cache holds if less
  std::optional<int64_t> cache_bytes;  // default: most of the free memory; committed as it fills
};

struct ModelInfo {
  std::string architecture;
  int64_t vocabulary = 0;
  int64_t context = 0;
  int64_t cache_tokens = 0;  // for all sequences together
  DType weight_dtype = DType::kFloat32;
  DType kv_dtype = DType::kFloat32;
  Sampling sampling;  // what the model's files recommend
  std::vector<int64_t> end_tokens;

  // What one token costs, for reporting speed as a share of the hardware's limit.
  int64_t weight_bytes = 0;          // read in each step
  int64_t layer_operations = 0;      // in the layers' matrix products
  int64_t attention_operations = 0;  // for each key that it sees
  int64_t kv_bytes = 0;              // in the cache
};

/// One thread at a time may use an engine. Separate engines are independent.
class FOVEAL_API Engine {
 public:
  /// `folder` holds config.json and safetensors weights.
  explicit Engine(const std::filesystem::path& folder, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const ModelInfo& info() const;

  /// Queues a generation, and returns the id that its Progress will carry.
  int64_t submit(Generation generation);
  /// Does nothing for an id that has finished.
  void cancel(int64_t id);
  /// Runs the model once, over the next token of every reply and as much of the prompts as fits.
  /// Returns nothing only when no generation is left. If it throws, it can be called again.
  std::vector<Progress> step();

  /// The logits after each of `tokens`: [tokens, vocabulary].
  std::vector<float> logits(std::span<const int64_t> tokens);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace foveal
