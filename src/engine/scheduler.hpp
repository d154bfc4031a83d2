// Decides which tokens each step runs. It knows pages and lengths, but no tensors.
#pragma once

#include <map>

#include "engine/page_pool.hpp"
#include "engine/sampler.hpp"
#include "model/step.hpp"

namespace foveal {

struct Sequence {
  Sequence(Generation generation, int64_t context, PagePool& pool);

  int64_t length() const { return std::ssize(tokens); }

  std::vector<int64_t> tokens;  // the prompt, then the reply
  int64_t prompt_length;
  int64_t limit;  // of the length
  std::vector<int64_t> end_tokens;
  Sampler sampler;
  Pages pages;
  int64_t cached = 0;  // tokens whose keys and values are in the pages
};

class Scheduler {
 public:
  Scheduler(int64_t pages, int64_t context) : pool_(pages), context_(context) {}

  int64_t submit(Generation&& generation);
  void cancel(int64_t id) { sequences_.erase(id); }

  /// The next step. Nothing counts as done until commit(), so a step may be abandoned.
  Step schedule();
  /// Takes the logits [outputs, vocabulary] of the scheduled step.
  std::vector<Progress> commit(std::span<float> logits, int64_t vocabulary);

  /// Gives `pages`, which are no sequence's, room for `tokens`.
  void reserve(Pages& pages, int64_t tokens) { make_room(pages, tokens, -1); }
  PagePool& pool() { return pool_; }

 private:
  struct Scheduled {
    int64_t id;
    int64_t tokens;  // 0 for a reply that has no room for any
  };

  bool make_room(Pages& pages, int64_t tokens, int64_t id);

  PagePool pool_;
  int64_t context_;
  int64_t next_id_ = 0;
  std::map<int64_t, Sequence> sequences_;  // oldest first; those that hold pages come first
  std::vector<Scheduled> scheduled_;
};

}  // namespace foveal
