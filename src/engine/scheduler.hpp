// Continuous batching: decides which tokens each step runs, with chunked prefill, preemption and
// speculative decoding. It knows pages and lengths, but no tensors.
#pragma once

#include "engine/chunk_budget.hpp"
#include "engine/request.hpp"

namespace foveal::engine {

class Scheduler {
 public:
  Scheduler(KvCacheManager& kv_cache, const Footprint& footprint, int64_t context, bool speculates)
      : kv_cache_(kv_cache), chunks_(footprint), context_(context), speculates_(speculates) {}

  /// An urgent request counts as the oldest, and has each step to itself until it ends.
  int64_t submit(Generation&& generation, bool urgent = false);
  void cancel(int64_t id);

  /// The next batch. Nothing counts as done until commit(), so a batch may be abandoned.
  const Batch& schedule();
  /// Takes the logits [outputs, vocabulary] of the scheduled batch, and the time that it took.
  std::vector<Progress> commit(std::span<float> logits, int64_t vocabulary, double seconds);
  /// In place of commit() when memory ran out: ends the request that asked for most.
  std::vector<Progress> fail_step();

  EngineLoad load() const;

 private:
  struct Scheduled {
    int64_t id;
    int64_t tokens;  // 0 for one that ends with no step
    Range outputs;   // its rows of the logits
    std::vector<Progress> report;
    int64_t accepted = 0;  // of the tokens
  };
  /// What the requests of a step have to divide, in tokens.
  struct Budget {
    int64_t prompts = 0;
    int64_t drafts = 0;   // for each decoding request
    int64_t outputs = 0;  // beyond one for each request
    std::optional<int64_t> overtaker;
    int64_t overtaker_tokens = 0;
  };

  /// The oldest so many requests may run.
  int64_t admitted() const {
    const bool urgent = !requests_.empty() && requests_.begin()->first < 0;
    return urgent ? 1 : std::min(std::ssize(requests_), Batch::kMaxOutputs);
  }
  Budget plan_budget();
  int64_t plan_decode(int64_t id, Request& request, int64_t drafts);
  int64_t plan_prefill(int64_t id, Request& request, Budget& budget);
  template <class Condition>
  bool preempt_until(int64_t id, const Condition& enough);
  int64_t reserve(int64_t id, Request& request, int64_t tokens);
  void release(Request& request);
  void discard(int64_t id);
  void sample(std::span<float> logits, int64_t vocabulary);

  KvCacheManager& kv_cache_;
  ChunkBudget chunks_;
  int64_t context_;
  bool speculates_;
  int64_t next_id_ = 0;
  int64_t next_urgent_id_ = -1;
  std::map<int64_t, Request> requests_;  // oldest first
  std::vector<Scheduled> scheduled_;
  Batch batch_;
  int64_t suspect_ = 0;  // the request to blame if memory runs out
};

}  // namespace foveal::engine
