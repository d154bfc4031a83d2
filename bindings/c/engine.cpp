#include "foveal/engine.h"

#include <set>

#include "c/status.hpp"
#include "c/structs.hpp"
#include "core/path.hpp"
#include "engine/options.hpp"

struct foveal_engine {
  foveal::Engine engine;
  foveal_sampling sampling{};  // the model's own
};

namespace {

namespace c = foveal::c;
using c::guarded;
using c::list;

static_assert(FOVEAL_Q4_K == static_cast<int>(foveal::Quantization::kQ4_K));
static_assert(FOVEAL_ROTATED_INT8 == static_cast<int>(foveal::Quantization::kInt8));
static_assert(FOVEAL_FINISH_CANCELLED == static_cast<int>(foveal::Finish::kCancelled));

std::optional<int64_t> unless_zero(int64_t value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

foveal::EngineOptions options_of(const foveal_engine_options* pointer) {
  foveal::EngineOptions options;
  if (pointer == nullptr) return options;
  const foveal_engine_options given = c::sized("options", pointer);
  options.quantize = static_cast<foveal::Quantization>(given.quantize);
  if (given.kv_dtype != nullptr) options.kv_dtype = static_cast<foveal::DType>(*given.kv_dtype);
  options.context = unless_zero(given.context);
  options.cache_bytes = unless_zero(given.cache_bytes);
  options.ring = unless_zero(given.ring);
  if (given.keep != nullptr) options.keep = *given.keep;
  options.deterministic = given.deterministic;
  options.lock = given.lock;
  if (given.device != nullptr) options.device = static_cast<foveal::Device>(*given.device);
  for (const char* const* next = given.settings; next != nullptr && *next != nullptr; ++next) {
    const std::string_view setting = *next;
    const size_t equals = setting.find('=');
    foveal::require(equals != setting.npos, "a setting is '", setting, "', but must be name=value");
    foveal::engine::set_option(options, setting.substr(0, equals), setting.substr(equals + 1));
  }
  return options;
}

foveal::Sampling sampling_of(const foveal_sampling& given) {
  return {.repetition_penalty = given.repetition_penalty == 0 ? 1 : given.repetition_penalty,
          .presence_penalty = given.presence_penalty,
          .frequency_penalty = given.frequency_penalty,
          .temperature = given.temperature,
          .top_k = given.top_k,
          .top_p = given.top_p == 0 ? 1 : given.top_p,
          .min_p = given.min_p};
}

foveal::Generation generation_of(const foveal::Engine& engine, const foveal_generation* pointer) {
  const foveal_generation given = c::sized("generation", pointer);
  auto generation = engine.default_generation(list("prompt", given.prompt, given.prompt_count));
  if (given.sampling) generation.sampling = sampling_of(c::sized("sampling", given.sampling));
  if (given.seed) generation.sampling.seed = *given.seed;
  generation.max_tokens = unless_zero(given.max_tokens);
  if (given.end_tokens)
    generation.end_tokens = list("end_tokens", given.end_tokens, given.end_token_count);
  const std::vector biases = list("biases", given.biases, given.bias_count);
  for (size_t index = 0;
       const int64_t token : list("bias_tokens", given.bias_tokens, biases.size())) {
    generation.logit_bias[token] += biases[index++];
  }
  if (given.scores) generation.scores = *given.scores;
  generation.score_prompt = given.score_prompt;
  return generation;
}

bool tell(foveal_callback callback, const foveal::Progress& progress, void* user) {
  struct Held {
    std::vector<int64_t> tokens;
    std::vector<float> logprobs;
    foveal_score score;
  };
  std::vector<Held> held(progress.scores.size());
  std::vector<const foveal_score*> scores;
  for (const foveal::Score& given : progress.scores) {
    auto& [tokens, logprobs, score] = held[scores.size()];
    for (const auto& [token, logprob] : given.likeliest) {
      tokens.push_back(token);
      logprobs.push_back(logprob);
    }
    score = {sizeof(score), given.logprob, tokens.data(), logprobs.data(), tokens.size()};
    scores.push_back(&score);
  }
  const int64_t token = progress.token.value_or(-1);
  const auto finish = static_cast<int32_t>(progress.finish);
  const foveal_progress copy{sizeof(copy), progress.id,     progress.prefilled, token,
                             finish,       progress.cached, scores.data(),      scores.size()};
  return callback(&copy, user);
}

}  // namespace

foveal_status foveal_engine_create(const char* model, const foveal_engine_options* options,
                                   foveal_engine** engine) {
  return guarded([&] {
    c::present("engine", engine) = nullptr;
    *engine = new foveal_engine{
        foveal::Engine(foveal::from_utf8(&c::present("model", model)), options_of(options))};
    const auto [repetition, presence, frequency, temperature, k, p, min_p, seed] =
        (*engine)->engine.info().sampling;
    const size_t size = sizeof(foveal_sampling);
    (*engine)->sampling = {size, repetition, presence, frequency, temperature, k, p, min_p};
  });
}

void foveal_engine_destroy(foveal_engine* engine) { delete engine; }

foveal_status foveal_engine_info(const foveal_engine* engine, foveal_model_info* info) {
  return guarded([&] {
    const foveal::ModelInfo& model = c::present("engine", engine).engine.info();
    c::write_sized(foveal_model_info{c::checked_size("info", info), model.architecture.c_str(),
                                     model.parameters, model.vocabulary, model.context,
                                     model.end_tokens.data(), model.end_tokens.size(),
                                     &engine->sampling, model.warning.c_str()},
                   info);
  });
}

foveal_status foveal_engine_generate(foveal_engine* engine, const foveal_generation* generation,
                                     foveal_callback callback, void* user, int32_t* finish) {
  return guarded([&] {
    foveal::Engine& own = c::present("engine", engine).engine;
    c::present("callback", callback);
    const foveal::Finish reason = own.generate(
        generation_of(own, generation),
        [&](const foveal::Progress& progress) { return tell(callback, progress, user); });
    if (finish != nullptr) *finish = static_cast<int32_t>(reason);
  });
}

foveal_status foveal_engine_submit(foveal_engine* engine, const foveal_generation* generation,
                                   int64_t* id) {
  return guarded([&] {
    foveal::Engine& own = c::present("engine", engine).engine;
    int64_t& result = c::present("id", id);
    result = own.submit(generation_of(own, generation));
  });
}

foveal_status foveal_engine_step(foveal_engine* engine, foveal_callback callback, void* user,
                                 bool* idle) {
  return guarded([&] {
    foveal::Engine& own = c::present("engine", engine).engine;
    c::present("callback", callback);
    const std::vector<foveal::Progress> report = own.step();
    if (idle != nullptr) *idle = report.empty();
    std::set<int64_t> cancelled;
    for (const foveal::Progress& progress : report) {
      if (cancelled.contains(progress.id) || tell(callback, progress, user)) continue;
      cancelled.insert(progress.id);
      own.cancel(progress.id);
    }
  });
}

foveal_status foveal_engine_cancel(foveal_engine* engine, int64_t id) {
  return guarded([&] { c::present("engine", engine).engine.cancel(id); });
}

foveal_status foveal_engine_logits(foveal_engine* engine, const int64_t* tokens, size_t count,
                                   float* logits) {
  return guarded([&] {
    float* out = &c::present("logits", logits);
    std::ranges::copy(c::present("engine", engine).engine.logits(list("tokens", tokens, count)),
                      out);
  });
}
