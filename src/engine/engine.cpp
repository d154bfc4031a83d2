#include "foveal/engine.hpp"

#include <chrono>

#include "core/path.hpp"
#include "core/scope_exit.hpp"
#include "engine/drafting.hpp"
#include "engine/fingerprint.hpp"
#include "engine/ranks.hpp"
#include "engine/scheduler.hpp"

namespace foveal {

using namespace engine;

namespace {

constexpr int64_t kMostScores = 1024;
constexpr int64_t kUsualDiskBytes = int64_t{16} << 30;

/// The KV caches of all engines draw on it. Each new engine sets it by the memory that is then
/// free, in which the pages that others have touched are already counted.
MemoryBudget shared_budget;

}  // namespace

struct Engine::State {
  State(const std::filesystem::path& path, const EngineOptions& options, Cluster* cluster)
      : model(open_model(path, options.lora), options, cluster),
        kv_cache(model.footprint.pools, model.memory.context,
                 model.memory.shared_cache_bytes ? &shared_budget : nullptr),
        disk(options.cache_dir.empty() ? nullptr
                                       : std::make_unique<DiskCache>(
                                             kv_cache, model.executor, from_utf8(options.cache_dir),
                                             options.cache_dir_bytes.value_or(kUsualDiskBytes),
                                             fingerprint_of(model, options))),
        images(path, model.beside(options), model.model, disk.get()),
        scheduler(kv_cache, model.footprint, model.memory.context, model.model.width(),
                  engine::make_speculator(
                      options, model, kv_cache,
                      [this](const engine::Batch& batch) { return forward(batch, nullptr); }),
                  disk.get(), &images) {
    // The host must sample some batches, and its rounding is not the device's.
    if (dynamic_cast<TokenDrawer*>(&model.placement.backend) && !options.deterministic &&
        model.info.vocabulary <= Draws::kMostTokens) {
      scheduler.draw_on_device();
    }
    if (cluster) relay.emplace(*cluster);
    if (model.memory.shared_cache_bytes) shared_budget = *model.memory.shared_cache_bytes;
  }
  ~State() {
    const bool held = model.memory.shared_cache_bytes && !model.memory.experts_mapped;
    if (held) shared_budget += model.footprint.weight_bytes / 4 * 3;
  }

  engine::Executor::Outputs forward(const engine::Batch& batch, Profile* wanted) {
    if (batch.size() == 0) return {};
    return relay ? relay->lead(model.executor, batch, wanted) : model.executor.run(batch, wanted);
  }

  std::vector<Progress> step() {
    Profile* wanted = profile ? &*profile : nullptr;
    std::optional<TaskTimer> timer;
    if (wanted != nullptr && times_tasks) timer.emplace();
    try {
      const engine::Batch& batch = scheduler.schedule();
      const auto start = std::chrono::steady_clock::now();
      const engine::Executor::Outputs outputs = forward(batch, wanted);
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      std::vector<Progress> report;
      record(wanted, {"sample"}, [&] {
        report =
            scheduler.commit(outputs.logits, outputs.hidden, model.info.vocabulary, taken.count());
      });
      return report;
    } catch (const std::bad_alloc&) {
      return scheduler.fail_step();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kOutOfMemory) throw;
      return scheduler.fail_step();
    }
  }

  Finish run_to_end(int64_t id, const std::function<bool(const Progress&)>& callback) {
    const ScopeExit ending([&] { cancel(id); });
    for (auto report = step(); !report.empty(); report = step()) {
      for (const Progress& progress : report) {
        if (progress.id != id) waiting.push_back(progress);
      }
      for (const Progress& progress : report) {
        if (progress.id != id) continue;
        const bool wanted = callback(progress);
        if (progress.finish != Finish::kNone) return progress.finish;
        if (!wanted) return Finish::kCancelled;
      }
    }
    return Finish::kCancelled;  // the callback called cancel()
  }

  void cancel(int64_t id) {
    scheduler.cancel(id);
    std::erase_if(waiting, [id](const Progress& progress) { return progress.id == id; });
  }

  LoadedModel model;
  KvCacheManager kv_cache;
  std::unique_ptr<DiskCache> disk;
  ImageEncoder images;
  Scheduler scheduler;
  std::optional<Relay> relay;
  std::optional<Profile> profile;
  bool times_tasks = false;
  std::vector<Progress> waiting;  // of other generations, from the steps of run_to_end()
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options)
    : Engine(model, options, nullptr) {}
Engine::Engine(const std::filesystem::path& model, const EngineOptions& options, Cluster* cluster)
    : state_(std::make_unique<State>(model, options, cluster)) {}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ModelInfo& Engine::info() const { return state_->model.info; }
const Footprint& Engine::footprint() const { return state_->model.footprint; }
std::string Engine::image_settings() const { return state_->images.settings(); }
EngineLoad Engine::load() const { return state_->scheduler.load(); }

Profile Engine::profile(bool onward, bool time_tasks) {
  state_->times_tasks = time_tasks;
  return std::exchange(state_->profile, onward ? std::optional(Profile()) : std::nullopt)
      .value_or(Profile());
}

Generation Engine::default_generation(std::vector<int64_t> prompt) const {
  return {
      .prompt = std::move(prompt), .sampling = info().sampling, .end_tokens = info().end_tokens};
}

void Engine::check(const Generation& generation) const {
  const auto check_token = [&](int64_t token) {
    require(token >= 0 && token < info().vocabulary, "token id ", token,
            " is outside the vocabulary, which runs from 0 to ", info().vocabulary - 1);
  };
  require(!generation.prompt.empty(), "the prompt is empty, but needs at least one token");
  require(std::ssize(generation.prompt) <= info().context, "the prompt has ",
          generation.prompt.size(), " tokens, but the context holds only ", info().context);
  std::ranges::for_each(generation.prompt, check_token);
  std::ranges::for_each(generation.forced_tokens, check_token);
  check_sampling(generation.sampling);
  for (const auto& [name, count] :
       {std::pair{"max_tokens", generation.max_tokens}, {"logits_from", generation.logits_from}}) {
    require(count.value_or(0) >= 0, name, " is ", count.value_or(0), ", but must be 0 or more");
  }
  const int64_t scores = generation.scores.value_or(0);
  require(scores >= 0 && scores <= kMostScores, "scores is ", scores, ", but must be from 0 to ",
          kMostScores);
  for (const auto& [token, bias] : generation.logit_bias) {
    check_token(token);
    require(bias < 1e30, "logit_bias is ", bias, " for token ", token, ", but must be below 1e30");
  }
  state_->images.place(generation);
}

int64_t Engine::submit(Generation generation) {
  check(generation);
  constexpr double kSuppression = -1e30;  // finite, in case a grammar allows nothing else
  for (const int64_t token : info().suppressed_tokens) {
    generation.logit_bias.emplace(token, kSuppression);
  }
  return state_->scheduler.submit(std::move(generation));
}

void Engine::cancel(int64_t id) { state_->cancel(id); }

std::vector<Progress> Engine::step() {
  return state_->waiting.empty() ? state_->step() : std::exchange(state_->waiting, {});
}

Finish Engine::generate(Generation generation,
                        const std::function<bool(const Progress&)>& callback) {
  return state_->run_to_end(submit(std::move(generation)), callback);
}

std::vector<float> Engine::logits(std::span<const int64_t> tokens) {
  Generation generation{
      .prompt = {tokens.begin(), tokens.end()}, .max_tokens = 0, .logits_from = 0};
  check(generation);
  std::vector<float> all;
  all.reserve(tokens.size() * info().vocabulary);
  const int64_t id = state_->scheduler.submit(std::move(generation), /*urgent=*/true);
  const Finish finish = state_->run_to_end(id, [&](const Progress& progress) {
    all.insert(all.end(), progress.logits.begin(), progress.logits.end());
    return true;
  });
  if (finish != Finish::kLength) fail(ErrorCode::kOutOfMemory, "memory ran out for these logits");
  return all;
}

}  // namespace foveal
