#include "foveal/engine.hpp"

#include "core/scope_exit.hpp"
#include "engine/runner.hpp"

namespace foveal {

struct Engine::State {
  State(const std::filesystem::path& model, const EngineOptions& options)
      : runner(Checkpoint::open(model), options) {}

  Runner runner;
  std::vector<Progress> waiting;  // of other generations, from the steps of generate()
};

Engine::Engine(const std::filesystem::path& model, const EngineOptions& options)
    : state_(std::make_unique<State>(model, options)) {}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ModelInfo& Engine::info() const { return state_->runner.info(); }

int64_t Engine::submit(Generation generation) {
  return state_->runner.submit(std::move(generation));
}

void Engine::cancel(int64_t id) {
  state_->runner.scheduler().cancel(id);
  std::erase_if(state_->waiting, [id](const Progress& progress) { return progress.id == id; });
}

std::vector<Progress> Engine::step() {
  return state_->waiting.empty() ? state_->runner.step() : std::exchange(state_->waiting, {});
}

Finish Engine::generate(Generation generation,
                        const std::function<bool(const Progress&)>& callback) {
  const int64_t id = submit(std::move(generation));
  const ScopeExit ending([&] { cancel(id); });
  for (auto report = state_->runner.step(); !report.empty(); report = state_->runner.step()) {
    for (const Progress& progress : report) {
      if (progress.id != id) state_->waiting.push_back(progress);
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

std::vector<float> Engine::logits(std::span<const int64_t> tokens) {
  return state_->runner.logits(tokens);
}

}  // namespace foveal
