#include "foveal/engine.hpp"

#include <algorithm>

#include "backends/cpu/model_backend.hpp"
#include "engine/defaults.hpp"
#include "engine/scheduler.hpp"
#include "model/model.hpp"

namespace foveal {
namespace {

void check_options(const EngineOptions& options) {
  const DType dtype = options.kv_dtype.value_or(DType::kFloat32);
  require(dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBfloat16,
          "kv_dtype is ", dtype, ", but must be float32, float16 or bfloat16");
  require(options.context.value_or(1) > 0, "context is ", options.context.value_or(1),
          ", but must be 1 or more");
}

void size_cache(const Model& model, const EngineOptions& options, ModelInfo& info) {
  const int64_t trained = model.network().context;
  require(options.context.value_or(trained) <= trained, "context is ", options.context.value_or(0),
          ", but the model has only ", trained, " positions");
  const int64_t page_bytes = info.kv_bytes * Step::kPageSize;
  const int64_t bytes = options.cache_bytes.value_or(model.backend().free_bytes() / 4 * 3);
  const int64_t needed = ceil_div(options.context.value_or(1), Step::kPageSize) * page_bytes;
  if (bytes < needed) {
    fail(options.cache_bytes ? ErrorCode::kInvalidArgument : ErrorCode::kOutOfMemory,
         options.cache_bytes ? "cache_bytes is " : "the memory free for the cache is ", bytes,
         " bytes, but a context of ", options.context.value_or(Step::kPageSize), " tokens needs ",
         needed);
  }
  const int64_t room = bytes / page_bytes * Step::kPageSize;
  info.context = options.context.value_or(std::min(trained, room));
  info.cache_tokens = std::min(room, Step::kMaxOutputs * round_up(info.context, Step::kPageSize));
}

ModelInfo describe(const std::filesystem::path& folder, const Config& config, const Model& model,
                   const EngineOptions& options) {
  const Weights& head = *model.network().head;
  const Cost& blocks = model.block_cost();
  Cost whole = blocks;
  whole.add(head);

  ModelInfo info;
  info.architecture = config.text("model_type");
  info.vocabulary = head.outputs;
  info.weight_dtype = head.dtype;
  info.kv_dtype = options.kv_dtype.value_or(head.dtype);
  info.weight_bytes = whole.weight_bytes;
  info.layer_operations = blocks.weight_operations;
  info.attention_operations = blocks.key_operations;
  info.kv_bytes = blocks.cache_elements * size_of(info.kv_dtype);
  read_defaults(folder, config, info);
  size_cache(model, options, info);
  return info;
}

void check_prompt(std::span<const int64_t> tokens, const ModelInfo& info) {
  require(!tokens.empty(), "the prompt is empty, but needs at least one token");
  require(std::ssize(tokens) <= info.context, "the prompt has ", tokens.size(),
          " tokens, but the context holds only ", info.context);
  for (const int64_t token : tokens) {
    require(token >= 0 && token < info.vocabulary, "token id ", token,
            " is outside the vocabulary, which runs from 0 to ", info.vocabulary - 1);
  }
}

}  // namespace

struct Engine::State {
  State(const std::filesystem::path& folder, const Config& config, const EngineOptions& options)
      : model(folder, config, cpu::make_model_backend()),
        info(describe(folder, config, model, options)),
        scheduler(info.cache_tokens / Step::kPageSize, info.context) {
    model.allocate(info.kv_dtype, info.cache_tokens / Step::kPageSize);
  }

  Model model;
  ModelInfo info;
  Scheduler scheduler;
};

Engine::Engine(const std::filesystem::path& folder, const EngineOptions& options) {
  check_options(options);
  state_ = std::make_unique<State>(folder, Config(folder / "config.json"), options);
}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ModelInfo& Engine::info() const { return state_->info; }

int64_t Engine::submit(Generation generation) {
  check_prompt(generation.prompt, info());
  check_sampling(generation.sampling);
  require(generation.max_tokens.value_or(0) >= 0, "max_tokens is ",
          generation.max_tokens.value_or(0), ", but must be 0 or more");
  return state_->scheduler.submit(std::move(generation));
}

void Engine::cancel(int64_t id) { state_->scheduler.cancel(id); }

std::vector<Progress> Engine::step() {
  const Step step = state_->scheduler.schedule();
  const std::span<float> logits =
      step.size() > 0 ? state_->model.forward(step) : std::span<float>();
  return state_->scheduler.commit(logits, info().vocabulary);
}

std::vector<float> Engine::logits(std::span<const int64_t> tokens) {
  check_prompt(tokens, info());
  const int64_t length = std::ssize(tokens);
  Pages pages(state_->scheduler.pool());
  state_->scheduler.reserve(pages, length);
  std::vector<float> all;
  all.reserve(length * info().vocabulary);
  for (int64_t begin = 0; begin < length; begin += Step::kMaxOutputs) {
    const Range part{begin, std::min(begin + Step::kMaxOutputs, length)};
    Step step;
    step.add(tokens, part, pages.numbers(), part.size());
    const std::span<float> some = state_->model.forward(step);
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

}  // namespace foveal
