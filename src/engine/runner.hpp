#pragma once

#include "engine/memory.hpp"
#include "engine/relay.hpp"
#include "engine/scheduler.hpp"
#include "model/model.hpp"

namespace foveal {

/// What can be told of a model without reading its weights.
struct Survey {
  Survey(const Checkpoint& checkpoint, const EngineOptions& options, Cluster* cluster = nullptr);

  ModelInfo info;       // with the longest context that the model can take
  Footprint footprint;  // of this rank
};

/// The engine, and what only this project's own tools ask of it.
class Runner {
 public:
  /// With a cluster, every rank makes one, and all but the first then only follow().
  Runner(Checkpoint checkpoint, const EngineOptions& options, Cluster* cluster = nullptr);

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

  void follow();
  /// Whether a step across ranks has failed, after which the job can only end.
  bool broken() const { return relay_ && relay_->broken(); }

 private:
  Runner(Checkpoint&& checkpoint, const EngineOptions& options, Cluster* cluster,
         const Survey& survey);
  std::span<float> forward(const Step& step, Profile* profile = nullptr);
  void check_tokens(std::span<const int64_t> tokens, int64_t length) const;

  std::unique_ptr<ModelBackend> backend_;
  MemoryPlan memory_;
  ModelInfo info_;
  Model model_;
  std::vector<os::Mapping> files_;  // while experts are read from them
  std::optional<Relay> relay_;
  Scheduler scheduler_;
  std::map<int64_t, Pages> tapes_;
  int64_t next_tape_ = 0;
  std::vector<float> gathered_;  // logits of a feed that took several steps
};

}  // namespace foveal
