#pragma once

#include "engine/drafters/draft.hpp"
#include "engine/prompt_images.hpp"
#include "engine/sampler.hpp"
#include "kv_cache/disk_cache.hpp"

namespace foveal::engine {

/// A generation in the scheduler's care.
struct Request {
  Request(Generation generation, int64_t context, Allocation allocation, PromptImages images = {});

  int64_t length() const { return std::ssize(tokens); }
  int64_t pending() const { return length() - kv.length; }
  /// Only then is it known that its pages give finite logits.
  bool has_completion() const { return length() > prompt_length; }
  bool is_decoding() const { return has_completion() && pending() == 1; }
  bool is_forced() const { return length() - prompt_length < std::ssize(forced_tokens); }
  /// Whether the prompt has rows of logits still to be given out, or to be scored.
  bool is_reporting() const { return !unreported.empty(); }
  /// Whether it needs more of a step than the tokens that a device can draw.
  bool needs_logits() const {
    return scores || logits_from != kMaxPosition || is_forced() || !sampler.can_plan();
  }
  /// The first token whose logits it still needs.
  int64_t first_output() const { return is_reporting() ? unreported.begin : length() - 1; }

  /// Past its length, of the trunk of its draft.
  int64_t token_at(int64_t index) const {
    return index < length() ? tokens[index] : draft.trunk[index - length()].id;
  }

  /// What stays in the KV cache of the tokens that a step ran.
  struct Accepted {
    int64_t tokens = 0;
    std::optional<size_t> branch;  // that the last of them is from
  };
  /// Takes the logits [outputs, vocabulary] of a step that ran `ran` of its tokens, and those of
  /// the draft's branches, and adds to `report`. It leaves the KV cache alone.
  Accepted take_outputs(int64_t id, int64_t ran, std::span<float> logits, std::span<float> branches,
                        int64_t vocabulary, std::vector<Progress>& report);

  Sampler sampler;
  std::vector<int64_t> tokens;  // the prompt, then the completion
  int64_t prompt_length;
  int64_t limit;  // of the length
  std::vector<int64_t> end_tokens, forced_tokens;
  std::optional<int64_t> scores;
  bool scores_prompt;
  int64_t logits_from;
  Range unreported;
  int64_t computed = 0;  // tokens of the prompt that went through the model
  PromptImages images;
  bool awaits_image = false;  // in this step, which is why it may have no tokens
  bool is_drawn = false;      // likewise: each row of its outputs is only a token
  Allocation kv;
  DiskCache::Sequence on_disk;
  Draft draft;
  int64_t draft_tokens = 0, accepted_draft_tokens = 0;
  /// If a drafter reads it, the hidden state after so many tokens.
  std::vector<float> hidden;
  int64_t hidden_length = 0;

 private:
  /// Each takes the logits after one token: the first unreported, or the last.
  void report_prompt(std::span<const float> logits, Progress& progress);
  void take_token(std::span<float> logits, Progress& progress);
};

}  // namespace foveal::engine
