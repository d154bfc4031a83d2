#pragma once

#include "engine/memory.hpp"
#include "engine/scheduler.hpp"
#include "model/model.hpp"

namespace foveal {

/// What can be told of a model without reading its weights.
struct Survey {
  Survey(const Checkpoint& checkpoint, const EngineOptions& options);

  ModelInfo info;  // with the longest context that the model can take
  Footprint footprint;
};

/// The engine, and what only this project's own tools ask of it.
class Runner {
 public:
  Runner(Checkpoint checkpoint, const EngineOptions& options);

  const ModelInfo& info() const { return info_; }
  const Footprint& footprint() const { return model_.footprint(); }
  Scheduler& scheduler() { return scheduler_; }

  /// Any thread may call it, at any time.
  void check(const Generation& generation) const;
  int64_t submit(Generation generation);
  std::vector<Progress> step();
  std::vector<float> logits(std::span<const int64_t> tokens);

  /// A tape is a sequence whose tokens the caller gives. It shares no pages and guesses nothing.
  int64_t open_tape();
  void close_tape(int64_t tape) { tapes_.erase(tape); }
  /// Runs an equal part of `tokens` on each tape. Gives the logits of the last `outputs` of each.
  std::span<float> feed(std::span<const int64_t> tapes, std::span<const int64_t> tokens,
                        int64_t outputs, Profile* profile = nullptr);

 private:
  Runner(Checkpoint&& checkpoint, const EngineOptions& options, const Survey& survey);
  void check_tokens(std::span<const int64_t> tokens, int64_t length) const;

  std::unique_ptr<ModelBackend> backend_;
  MemoryPlan memory_;
  ModelInfo info_;
  Model model_;
  std::vector<os::Mapping> files_;  // while experts are read from them
  Scheduler scheduler_;
  std::map<int64_t, Pages> tapes_;
  int64_t next_tape_ = 0;
  std::vector<float> gathered_;  // logits of a feed that took several steps
};

}  // namespace foveal
