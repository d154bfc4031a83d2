#include "engine/scheduler.hpp"

#include <algorithm>

namespace foveal {

Sequence::Sequence(Generation generation, int64_t context, PagePool& pool)
    : tokens(std::move(generation.prompt)),
      prompt_length(length()),
      limit(length() + std::min(generation.max_tokens.value_or(context), context - length())),
      end_tokens(std::move(generation.end_tokens)),
      sampler(generation.sampling, tokens),
      pages(pool) {}

int64_t Scheduler::submit(Generation&& generation) {
  sequences_.try_emplace(next_id_, std::move(generation), context_, pool_);
  return next_id_++;
}

/// Takes pages from the youngest sequences, which later compute their keys again. The oldest can
/// always finish, since the pool holds a whole context.
bool Scheduler::make_room(Pages& pages, int64_t tokens, int64_t id) {
  auto victim = sequences_.rbegin();
  while (!pages.grow_to(ceil_div(tokens, Step::kPageSize))) {
    if (victim == sequences_.rend() || victim->first <= id) return false;
    victim->second.pages.release();
    victim->second.cached = 0;
    ++victim;
  }
  return true;
}

Step Scheduler::schedule() {
  // Each admitted sequence gets one token, so that replies keep flowing beside a long prompt.
  scheduled_.clear();
  int64_t spare = Step::kMaxTokens;
  for (auto& [id, sequence] : sequences_) {
    if (std::ssize(scheduled_) == Step::kMaxOutputs) break;
    const bool full = sequence.length() == sequence.limit;
    if (!full && !make_room(sequence.pages, sequence.length(), id)) break;
    scheduled_.push_back({id, full ? 0 : 1});
    spare -= scheduled_.back().tokens;
  }

  Step step;
  for (auto& [id, tokens] : scheduled_) {
    if (tokens == 0) continue;
    const Sequence& sequence = sequences_.at(id);
    tokens += std::min(spare, sequence.length() - sequence.cached - 1);
    spare -= tokens - 1;
    const Range part{sequence.cached, sequence.cached + tokens};
    step.add(sequence.tokens, part, sequence.pages.numbers(),
             part.end == sequence.length() ? 1 : 0);
  }
  return step;
}

std::vector<Progress> Scheduler::commit(std::span<float> logits, int64_t vocabulary) {
  std::vector<Progress> report;
  for (const auto& [id, tokens] : scheduled_) {
    Sequence& sequence = sequences_.at(id);
    sequence.cached += tokens;
    Progress progress{.id = id, .prefilled = std::min(sequence.cached, sequence.prompt_length)};
    if (sequence.cached == sequence.length()) {
      progress.token = sequence.sampler.next(logits.first(vocabulary));
      logits = logits.subspan(vocabulary);
      if (!progress.token) {
        progress.finish = Finish::kNotFinite;
      } else {
        sequence.tokens.push_back(*progress.token);
        if (std::ranges::count(sequence.end_tokens, *progress.token) > 0)
          progress.finish = Finish::kStop;
      }
    }
    if (progress.finish == Finish::kNone && sequence.length() == sequence.limit) {
      progress.finish = Finish::kLength;
    }
    if (progress.finish != Finish::kNone) sequences_.erase(id);
    report.push_back(progress);
  }
  return report;
}

}  // namespace foveal
