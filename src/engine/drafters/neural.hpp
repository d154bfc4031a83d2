// The drafters that run a network: another model, or a head on the model's own hidden states.
#pragma once

#include "engine/drafters/drafter.hpp"
#include "engine/drafters/step_costs.hpp"
#include "engine/loading.hpp"

namespace foveal::engine {

class NeuralDrafter : public Drafter {
 public:
  using Run = std::function<Executor::Outputs(const Batch&)>;

  /// Until it has been measured, it counts as free, so that it is tried.
  double seconds(int64_t requests) const override {
    return costs_.knows(1) || costs_.knows(requests) ? costs_.seconds(requests) : 0;
  }

 protected:
  /// `head_share` is the bytes of its output head over those that the target reads in a step.
  NeuralDrafter(Run run, int64_t vocabulary, double head_share)
      : run_(std::move(run)), vocabulary_(vocabulary), head_share_(head_share) {}

  /// Runs batch_, which has an output for each of `asking`, and proposes from those. Gives any
  /// hidden states.
  std::span<const float> run(Requests asking);

  Batch batch_;
  StepCosts costs_;

 private:
  int64_t useful_vocabulary(Requests asking) const;

  Run run_;
  int64_t vocabulary_;
  double head_share_;
};

/// A smaller model with the same vocabulary, and a KV cache of its own.
class ModelDrafter final : public NeuralDrafter {
 public:
  ModelDrafter(std::unique_ptr<LoadedModel> model, const LoadedModel& target);

  void extend(Requests requests) override;
  void forget(const Request& request) noexcept override;
  double seconds_to_catch_up(const Request& request) const override;

 private:
  struct Sequence {
    Allocation kv;
    std::vector<int64_t> tokens;  // that are in the cache: those committed, and then draft tokens
  };

  Sequence& sequence_of(const Request& request);
  bool add_tokens(const Request& request, Sequence& own, int64_t end, int64_t outputs);

  std::unique_ptr<LoadedModel> model_;
  KvCacheManager kv_cache_;
  std::map<const Request*, Sequence> sequences_;
};

/// The model's DraftHead. It uses the requests' own pages.
class HeadDrafter final : public NeuralDrafter {
 public:
  HeadDrafter(const LoadedModel& model, KvCacheManager& kv_cache, Run run);

  void extend(Requests requests) override;
  void forget(const Request& request) noexcept override { hidden_.erase(&request); }
  bool reads_hidden() const override { return true; }

 private:
  KvCacheManager& kv_cache_;
  int64_t width_;
  bool has_cache_;
  std::map<const Request*, std::vector<float>> hidden_;  // after the last token of its draft
};

}  // namespace foveal::engine
