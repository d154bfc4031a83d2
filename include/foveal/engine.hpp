// Language models: token ids in, token ids out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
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

struct Image;

/// As it is made, it has no end tokens: Engine::default_generation gives one with the model's.
struct Generation {
  std::vector<int64_t> prompt;
  Sampling sampling;
  std::optional<int64_t> max_tokens;  // default: until the context is full
  std::vector<int64_t> end_tokens;

  std::map<int64_t, double> logit_bias;  // by token, added before the penalties
  /// Asked before each token, with the one before it if that is of the reply. It must not throw.
  /// Token t may be chosen if bit t % 8 of byte t / 8 is set, and one token at least must be.
  std::function<std::vector<uint8_t>(std::optional<int64_t> last)> allowed_tokens;
  /// Asks for a Score for each new token, with this many of the likeliest.
  std::optional<int64_t> scores;
  bool score_prompt = false;  // likewise from its second token on; it then uses no cached prefix
  /// Asks for the logits after each token from this index on, of the prompt and then of the reply.
  std::optional<int64_t> logits_from;
  /// The reply begins with these, one a step, in place of sampling (teacher forcing).
  std::vector<int64_t> forced_tokens;
  /// By their first tokens in the prompt. For foveal's own front: their type is not public.
  std::map<int64_t, std::shared_ptr<const Image>> images;
};

/// Natural log-probabilities, as the model gives them before any bias or sampling.
struct Score {
  float logprob = 0;
  std::vector<std::pair<int64_t, float>> likeliest;  // tokens, the likeliest first
};

enum class Finish {
  kNone,
  kStop,       // the last token is an end token
  kLength,     // max_tokens, or the context
  kNotFinite,  // the model's logits overflowed or were NaN
  kOutOfMemory,
  kCancelled,  // by the callback of Engine::generate
};

/// A step gives one of these for each new token of a generation, or else one with no token.
struct Progress {
  int64_t id = 0;
  int64_t prefilled = 0;  // tokens of the prompt so far
  std::optional<int64_t> token;
  Finish finish = Finish::kNone;
  int64_t cached = 0;         // of those prefilled, which did not need computing
  std::vector<Score> scores;  // of the prompt's next tokens, and then of `token`
  std::vector<float> logits;  // the next rows [vocabulary] of those that were asked for
  // With a token, those of the generation so far.
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;
};

enum class Quantization { kNone, kQ8_0, kQ4_K, kInt8 };

struct EngineOptions {
  Quantization quantize = Quantization::kNone;  // of the weights that are not yet quantized
  std::optional<DType> kv_dtype;       // a float type, int8 or int4; default: by the weights
  std::optional<int64_t> context;      // default: the model's, or what the cache holds if less
  std::optional<int64_t> cache_bytes;  // default: most of the free memory; committed as it fills
  /// Sequences have no end: a token sees the first `keep` tokens, and the latest `ring - keep`.
  std::optional<int64_t> ring;
  int64_t keep = 4;
  /// The same logits whatever the batch, chunks, threads or cache hits. Only latent attention
  /// and GPUs need to be told.
  bool deterministic = false;
  bool lock = false;             // keeps the weights from being swapped out
  std::optional<Device> device;  // default: the one that is known to be fastest
  /// Called as the weights load, with their bytes so far and in all.
  std::function<void(int64_t, int64_t)> progress;
  /// For speculative decoding: "auto", "ngram", "mtp", "none", or the path of a draft model.
  std::string draft = "auto";
  std::string lora;  // the path of an adapter: PEFT's folder, or a GGUF file
  /// A folder that keeps the KV cache of prompts for later processes. ~Engine waits for its writes.
  std::string cache_dir;
  std::optional<int64_t> cache_dir_bytes;  // default: 16 GiB
  std::string mmproj;                      // the path of a GGUF model's vision tower
  // On a GPU. By default it takes what fits, and the CPU gets first experts and then layers.
  std::optional<int64_t> gpu_layers;   // at most the last so many; -1 means all
  std::optional<int64_t> cpu_experts;  // those of the first so many layers; -1 means all
  std::optional<int64_t> gpu_bytes;    // the most of its memory to count on
};

struct ModelInfo {
  std::string architecture;
  int64_t parameters = 0;
  int64_t vocabulary = 0;
  int64_t context = 0;
  std::string weight_format;  // of most weights, such as "bfloat16" or "q4_k"
  DType kv_dtype = DType::kFloat32;
  std::string device;           // "cpu", or such as "webgpu (Apple M2)"
  bool experts_mapped = false;  // they did not fit in memory, and are read from the file
  Sampling sampling;            // what the model's files recommend
  std::vector<int64_t> end_tokens;
  std::vector<int64_t> suppressed_tokens;  // never sampled, unless logit_bias names them
  std::string warning;                     // of unused tensors, or an option with no effect
  int64_t layers = 0;
  int64_t gpu_layers = 0;
  int64_t cpu_experts = 0;  // of a model on a GPU, the first layers whose experts are not
};

/// Generations, and the pages of the KV cache.
struct EngineLoad {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t pages = 0;
  int64_t used_pages = 0;
  int64_t evictable_pages = 0;  // that only the prefix cache holds
  int64_t encoded_images = 0;   // or tiles, by the vision tower so far
};

class Cluster;
struct Footprint;
struct OpRecord;

/// One thread at a time may use an engine. Those of a process take turns on one pool of threads
/// and, unless they are given cache_bytes, share the memory for their KV caches.
class FOVEAL_API Engine {
 public:
  /// `model` is a GGUF file, or a folder with config.json and safetensors.
  explicit Engine(const std::filesystem::path& model, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const ModelInfo& info() const;
  EngineLoad load() const;

  /// With the model's own end tokens and sampling.
  Generation default_generation(std::vector<int64_t> prompt) const;
  /// Throws what submit() would. Any thread may call it, at any time.
  void check(const Generation& generation) const;
  /// Queues a generation, and returns the id that its Progress will carry.
  int64_t submit(Generation generation);
  /// Does nothing for an id that has finished.
  void cancel(int64_t id);
  /// Runs the model once, over the next token of every reply and as much of the prompts as fits.
  /// Returns nothing only when no generation is left. If it throws, it can be called again.
  std::vector<Progress> step();

  /// Runs one generation to its end. `callback` gets each token, and each chunk of the prompt, and
  /// cancels by returning false. The progress of other generations waits for the next step().
  Finish generate(Generation generation, const std::function<bool(const Progress&)>& callback);

  /// The logits after each of `tokens`: [tokens, vocabulary]. No generation advances meanwhile.
  std::vector<float> logits(std::span<const int64_t> tokens);

  // For foveal's own commands. Their types are not public, and any release may change them.
  Engine(const std::filesystem::path& model, const EngineOptions& options, Cluster* cluster);
  const Footprint& footprint() const;
  /// JSON that tells how to resize images. Any thread may call it.
  std::string image_settings() const;
  /// Gives the ops that were timed since the last call, and says whether to time those to come.
  std::vector<OpRecord> profile(bool onward, bool time_tasks = false);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace foveal
