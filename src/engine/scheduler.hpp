// Continuous batching: decides which tokens each step runs, with chunked prefill, preemption and
// speculative decoding. It knows pages and lengths, but no tensors.
#pragma once

#include "engine/chunk_budget.hpp"
#include "engine/drafters/speculator.hpp"
#include "engine/image_encoder.hpp"

namespace foveal::engine {

class Scheduler {
 public:
  /// `width` is that of a hidden state.
  Scheduler(KvCacheManager& kv_cache, const Footprint& footprint, int64_t context, int64_t width,
            Speculator speculator, DiskCache* disk = nullptr, ImageEncoder* images = nullptr)
      : kv_cache_(kv_cache),
        disk_(disk),
        images_(images),
        chunks_(footprint),
        speculator_(std::move(speculator)),
        context_(context),
        width_(width) {}

  /// An urgent request counts as the oldest, and has each step to itself until it ends.
  int64_t submit(Generation&& generation, bool urgent = false);
  void cancel(int64_t id);
  /// Batches then have draws, unless a request needs their logits.
  void draw_on_device() { draws_on_device_ = true; }

  /// The next batch. Nothing counts as done until commit(), so a batch may be abandoned.
  const Batch& schedule();
  /// Takes the logits [outputs, vocabulary] of the scheduled batch, any hidden states that it asked
  /// for, and the time that it took.
  std::vector<Progress> commit(std::span<float> logits, std::span<const float> hidden,
                               int64_t vocabulary, double seconds);
  /// In place of commit() when memory ran out: ends the request that asked for most.
  std::vector<Progress> fail_step();

  EngineLoad load() const;

 private:
  struct Scheduled {
    int64_t id;
    int64_t tokens;  // 0 for one that ends with no step
    Range outputs;   // its rows of the logits
    std::vector<Progress> report;
    int64_t last_output = 0;  // of its sequence, which may have one only for its hidden state
    int64_t first_branch_output = 0;
    Request::Accepted accepted;
  };
  /// What the requests of a step have to divide, in tokens.
  struct Budget {
    int64_t prompts = 0;
    bool drafts = false;  // only if no prompt is waiting
    int64_t outputs = 0;  // beyond one for each request
    std::optional<int64_t> overtaker;
    int64_t overtaker_tokens = 0;
    int64_t rows = 0;  // left in the batch, which an image that is a span may take beyond its share
    ImageEncoder::Clock::time_point tower_deadline;
    const PromptImage* awaited = nullptr;  // the first that the tower did not finish
  };

  /// The oldest so many requests may run.
  int64_t admitted() const {
    const bool urgent = !requests_.empty() && requests_.begin()->first < 0;
    return urgent ? 1 : std::min<int64_t>(std::ssize(requests_), Batch::kMaxOutputs);
  }
  Budget plan_budget();
  void plan_drafts();
  void build_batch();
  void plan_draws();
  int64_t plan_prefill(int64_t id, Request& request, Budget& budget);
  int64_t fit_images(Request& request, int64_t tokens, Budget& budget);
  template <class Condition>
  bool preempt_until(int64_t id, const Condition& enough);
  int64_t reserve(int64_t id, Request& request, int64_t tokens, int64_t least = 1);
  void share(Request& request);
  void release(Request& request);
  void discard(int64_t id);
  void save(const Scheduled& part, Request& request) const;
  void keep_hidden(const Scheduled& part, Request& request, std::span<const float> hidden) const;
  void sample(std::span<float> logits, int64_t vocabulary);

  KvCacheManager& kv_cache_;
  DiskCache* disk_;
  ImageEncoder* images_;
  ChunkBudget chunks_;
  Speculator speculator_;
  int64_t context_, width_;
  bool draws_on_device_ = false;
  int64_t next_id_ = 0;
  int64_t next_urgent_id_ = -1;
  std::map<int64_t, Request> requests_;  // oldest first
  std::vector<Scheduled> scheduled_;
  Batch batch_;
  std::vector<int64_t> ids_;
  int64_t suspect_ = 0;  // the request to blame if memory runs out
};

}  // namespace foveal::engine
