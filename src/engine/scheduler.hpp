// Decides which tokens each step runs. It knows pages and lengths, but no tensors.
#pragma once

#include <map>

#include "engine/lookup.hpp"
#include "engine/pace.hpp"
#include "engine/pages.hpp"
#include "engine/sampler.hpp"

namespace foveal {

struct Sequence {
  Sequence(Generation generation, int64_t context, PageStore& store);

  int64_t length() const { return std::ssize(tokens); }
  int64_t pending() const { return length() - pages.length(); }
  /// Only then is it known that its pages give finite logits.
  bool has_replied() const { return length() > prompt_length; }
  bool is_replying() const { return has_replied() && pending() == 1; }
  bool is_scoring() const { return scored < prompt_length; }

  Sampler sampler;
  std::vector<int64_t> tokens;  // the prompt, then the reply
  int64_t prompt_length;
  int64_t limit;  // of the length
  std::vector<int64_t> end_tokens;
  std::optional<int64_t> scores;
  int64_t scored;        // the prompt's tokens before this need no score
  int64_t computed = 0;  // tokens of the prompt that went through the model
  Pages pages;
  Lookup lookup;
  std::vector<int64_t> draft;  // the last token, and guesses at those after it
};

/// Pages are of all pools together.
struct Load {
  int64_t running = 0;
  int64_t waiting = 0;
  int64_t pages = 0;
  int64_t used_pages = 0;
  int64_t evictable_pages = 0;
};

class Scheduler {
 public:
  /// `pages` has the size of each of the footprint's pools.
  Scheduler(const Footprint& footprint, std::span<const int64_t> pages, int64_t context)
      : store_(footprint.pools, pages), pace_(footprint), context_(context) {}

  int64_t submit(Generation&& generation);
  void cancel(int64_t id);

  /// The next step. Nothing counts as done until commit(), so a step may be abandoned.
  const Step& schedule();
  /// Takes the logits [outputs, vocabulary] of the scheduled step, and the time that it took.
  std::vector<Progress> commit(std::span<float> logits, int64_t vocabulary, double seconds);
  /// In place of commit() when memory ran out: ends the generation that asked for most.
  std::vector<Progress> fail_step();

  /// As Pages::reserve for pages that are no generation's, and so come before all of them.
  int64_t reserve(Pages& pages, int64_t tokens) { return reserve(pages, tokens, -1); }
  PageStore& store() { return store_; }
  Load load() const;

  bool speculates = true;

 private:
  struct Scheduled {
    int64_t id;
    int64_t tokens;  // 0 for one that ends with no step
    int64_t outputs = 0;
  };
  /// What the sequences of a step have to divide, in tokens.
  struct Budget {
    int64_t prompts = 0;
    int64_t guesses = 0;  // for each reply
    int64_t scores = 0;   // outputs beyond one for each sequence
    int64_t overtaker = -1;
    int64_t overtaker_tokens = 0;
  };

  Budget survey();
  int64_t plan_reply(int64_t id, Sequence& sequence, int64_t guesses);
  int64_t plan_prompt(int64_t id, Sequence& sequence, Budget& budget);
  template <class Condition>
  bool make_room(int64_t id, const Condition& enough);
  int64_t reserve(Pages& pages, int64_t tokens, int64_t id);
  void commit(const Scheduled& part, std::span<float> logits, int64_t vocabulary,
              std::vector<Progress>& report);
  void take_token(Sequence& sequence, std::span<float> logits, Progress& progress);

  PageStore store_;
  Pace pace_;
  int64_t context_;
  int64_t next_id_ = 0;
  std::map<int64_t, Sequence> sequences_;  // oldest first
  std::vector<Scheduled> scheduled_;
  Step step_;
  std::vector<float> unsampled_;  // a row of logits, as the model gave it
  int64_t suspect_ = 0;           // the generation to blame if memory runs out
};

}  // namespace foveal
