#include "engine/scheduler.hpp"

#include <algorithm>
#include <cmath>

namespace foveal {
namespace {

constexpr int64_t kFreeTokens = 12;  // a step of so few is bound by reading the weights

void let_go(Sequence& sequence) {
  if (sequence.has_replied()) sequence.pages.share(sequence.tokens);
  sequence.pages.clear();
}

/// `logits` has a row for each of the sequence's next tokens. Gives whether they were finite.
bool score_prompt(Sequence& sequence, std::span<const float> logits, int64_t vocabulary,
                  std::vector<Score>& scores) {
  const int64_t first = sequence.pages.length() + 1;
  for (; sequence.is_scoring() && (sequence.scored - first) * vocabulary < std::ssize(logits);
       ++sequence.scored) {
    const auto row = logits.subspan((sequence.scored - first) * vocabulary, vocabulary);
    scores.push_back(score_of(sequence.tokens[sequence.scored], row, sequence.scores.value_or(0)));
    if (std::isnan(scores.back().logprob)) return false;
  }
  return true;
}

}  // namespace

Sequence::Sequence(Generation generation, int64_t context, PageStore& store)
    : sampler(generation),
      tokens(std::move(generation.prompt)),
      prompt_length(length()),
      limit(length() + std::min(generation.max_tokens.value_or(context), context - length())),
      end_tokens(std::move(generation.end_tokens)),
      scores(generation.scores),
      scored(scores && generation.score_prompt ? 1 : length()),
      pages(store) {}

int64_t Scheduler::submit(Generation&& generation) {
  sequences_.try_emplace(next_id_, std::move(generation), context_, store_);
  return next_id_++;
}

void Scheduler::cancel(int64_t id) {
  if (auto node = sequences_.extract(id)) let_go(node.mapped());
}

/// Takes pages from the youngest sequences, which later compute again what the tree has lost by
/// then. The oldest can always finish, since the pools hold a whole context.
template <class Condition>
bool Scheduler::make_room(int64_t id, const Condition& enough) {
  if (enough()) return true;
  for (auto& [other, sequence] : sequences_) sequence.pages.slide(0);
  for (auto victim = sequences_.rbegin(); !enough(); ++victim) {
    if (victim == sequences_.rend() || victim->first <= id) return false;
    let_go(victim->second);
  }
  return true;
}

int64_t Scheduler::reserve(Pages& pages, int64_t tokens, int64_t id) {
  if (pages.reserve(tokens) == tokens) return tokens;
  pages.slide(0);
  make_room(id, [&] { return pages.reserve(tokens) > 0; });
  return pages.reserve(tokens);
}

/// Prompts go in order, so that each can use the pages of those before it. But a far shorter one
/// may take half of a step.
Scheduler::Budget Scheduler::survey() {
  int64_t replies = 0;
  const Sequence* first = nullptr;
  const Sequence* shortest = nullptr;
  Budget budget;
  for (int64_t seen = 0; auto& [id, sequence] : sequences_) {
    if (seen++ == Step::kMaxOutputs) break;
    suspect_ = id;
    if (!sequence.is_replying() && !sequence.is_scoring()) sequence.pages.adopt(sequence.tokens);
    if (sequence.is_replying()) {
      ++replies;
    } else if (first == nullptr) {
      first = &sequence;
    } else if (sequence.pending() < (shortest ? shortest->pending() : first->pending() / 4)) {
      shortest = &sequence;
      budget.overtaker = id;
    }
  }
  if (first == nullptr) {
    budget.guesses = speculates ? kFreeTokens / std::max<int64_t>(replies, 1) - 1 : 0;
    return budget;
  }
  budget.scores = std::max<int64_t>(Step::kMaxOutputs - std::ssize(sequences_), 0);
  budget.prompts =
      std::min(pace_.chunk(first->pages.length(), replies), Step::kMaxTokens - replies);
  if (shortest != nullptr) {
    budget.overtaker_tokens = std::min(shortest->pending(), budget.prompts / 2);
    budget.prompts -= budget.overtaker_tokens;
  }
  return budget;
}

int64_t Scheduler::plan_reply(int64_t id, Sequence& sequence, int64_t guesses) {
  sequence.draft.assign(1, sequence.tokens.back());
  sequence.lookup.guess(sequence.tokens, std::min(guesses, sequence.limit - sequence.length() - 1),
                        sequence.draft);
  sequence.draft.resize(reserve(sequence.pages, std::ssize(sequence.draft), id));
  return std::ssize(sequence.draft);
}

int64_t Scheduler::plan_prompt(int64_t id, Sequence& sequence, Budget& budget) {
  sequence.draft.clear();
  int64_t& allowed = id == budget.overtaker ? budget.overtaker_tokens : budget.prompts;
  if (allowed == 0) return 0;
  // One that could not finish would only lose its pages again, and those after it wait their turn.
  if (!make_room(id, [&] { return sequence.pages.could_reach(sequence.length()); })) {
    return allowed = 0;
  }
  int64_t tokens = std::min(allowed, sequence.pending());
  if (sequence.is_scoring()) {
    tokens = std::min(tokens, 1 + budget.scores);
    budget.scores -= tokens - 1;
  }
  tokens = reserve(sequence.pages, tokens, id);
  allowed -= tokens;
  return tokens;
}

const Step& Scheduler::schedule() {
  scheduled_.clear();
  Budget budget = survey();
  for (int64_t seen = 0; auto& [id, sequence] : sequences_) {
    if (seen++ == Step::kMaxOutputs) break;
    suspect_ = id;
    const bool full = sequence.length() == sequence.limit && !sequence.is_scoring();
    const int64_t tokens = full                     ? 0
                           : sequence.is_replying() ? plan_reply(id, sequence, budget.guesses)
                                                    : plan_prompt(id, sequence, budget);
    // The oldest lacks room only if pages are held outside any generation.
    if (tokens > 0 || full || seen == 1) scheduled_.push_back({id, tokens});
  }

  std::ranges::sort(scheduled_, {}, [](Scheduled part) { return std::pair(part.tokens, part.id); });
  step_.clear();
  for (auto& [id, tokens, outputs] : scheduled_) {
    if (tokens == 0) continue;
    suspect_ = id;
    const Sequence& sequence = sequences_.at(id);
    const int64_t position = sequence.pages.length();
    const bool all = sequence.is_replying() || sequence.is_scoring();
    outputs = all ? tokens : tokens == sequence.pending() ? 1 : 0;
    step_.add(sequence.is_replying() ? sequence.draft
                                     : std::span(sequence.tokens).subspan(position, tokens),
              position, sequence.pages.lists(), outputs);
  }
  return step_;
}

std::vector<Progress> Scheduler::commit(std::span<float> logits, int64_t vocabulary,
                                        double seconds) {
  std::vector<Progress> report;
  report.reserve(scheduled_.size() + step_.outputs.size());
  pace_.observe(step_, seconds);
  for (const Scheduled& part : scheduled_) {
    try {
      commit(part, logits.first(part.outputs * vocabulary), vocabulary, report);
    } catch (const std::bad_alloc&) {
      report.push_back({.id = part.id, .finish = Finish::kOutOfMemory});
    }
    logits = logits.subspan(part.outputs * vocabulary);
    const Finish finish = report.back().finish;
    if (finish == Finish::kStop || finish == Finish::kLength) cancel(part.id);
    if (finish != Finish::kNone) sequences_.erase(part.id);
  }
  return report;
}

/// Each row of logits after the first counts only if the token before it was guessed right.
void Scheduler::commit(const Scheduled& part, std::span<float> logits, int64_t vocabulary,
                       std::vector<Progress>& report) {
  Sequence& sequence = sequences_.at(part.id);
  Progress progress{.id = part.id};
  int64_t rows = part.outputs;
  if (!sequence.has_replied()) sequence.computed += part.tokens;
  if (sequence.is_scoring()) {
    if (!score_prompt(sequence, logits, vocabulary, progress.scores)) {
      return report.push_back({.id = part.id, .finish = Finish::kNotFinite});
    }
    rows = part.tokens == sequence.pending() && sequence.length() < sequence.limit ? 1 : 0;
    logits = logits.last(rows * vocabulary);
  }
  sequence.pages.advance(part.tokens - rows);
  progress.prefilled = std::min(sequence.pages.length() + rows, sequence.prompt_length);
  progress.cached = std::max<int64_t>(progress.prefilled - sequence.computed, 0);
  if (part.tokens == 0) progress.finish = Finish::kOutOfMemory;
  if (sequence.length() == sequence.limit && !sequence.is_scoring()) {
    progress.finish = Finish::kLength;
  }
  if (rows == 0) report.push_back(progress);
  for (int64_t row = 0; row < rows && progress.finish == Finish::kNone; ++row) {
    if (row > 0 && sequence.draft[row] != sequence.tokens.back()) break;
    take_token(sequence, logits.subspan(row * vocabulary, vocabulary), progress);
    report.push_back(progress);
    progress.scores.clear();
  }
}

void Scheduler::take_token(Sequence& sequence, std::span<float> logits, Progress& progress) {
  if (sequence.scores) unsampled_.assign(logits.begin(), logits.end());
  progress.token = sequence.sampler.next(logits);
  if (!progress.token) {
    progress.finish = Finish::kNotFinite;
    return;
  }
  const int64_t token = *progress.token;
  if (sequence.scores) progress.scores.push_back(score_of(token, unsampled_, *sequence.scores));
  sequence.tokens.push_back(token);
  sequence.pages.advance(1);
  if (sequence.length() == sequence.prompt_length + 1) sequence.pages.share(sequence.tokens);
  if (sequence.length() == sequence.limit) progress.finish = Finish::kLength;
  if (std::ranges::count(sequence.end_tokens, token) > 0) progress.finish = Finish::kStop;
}

Load Scheduler::load() const {
  Load load;
  for (const auto& [id, sequence] : sequences_) {
    ++(sequence.pages.length() > 0 ? load.running : load.waiting);
  }
  for (const PagePool& pool : store_.pools) {
    load.pages += pool.size();
    load.used_pages += pool.size() - pool.available();
    load.evictable_pages += pool.evictable();
  }
  return load;
}

std::vector<Progress> Scheduler::fail_step() {
  if (sequences_.erase(suspect_) == 0) return {};
  return {{.id = suspect_, .finish = Finish::kOutOfMemory}};
}

}  // namespace foveal
