#include "engine/scheduler.hpp"

#include "backends/cpu/parallel.hpp"
#include "core/interrupt.hpp"

namespace foveal::engine {

constexpr int64_t kFreeTokens = 12;  // a step of so few is bound by reading the weights

int64_t Scheduler::submit(Generation&& generation, bool urgent) {
  const int64_t id = urgent ? next_urgent_id_-- : next_id_++;
  requests_.try_emplace(id, std::move(generation), context_, kv_cache_.start());
  return id;
}

/// Leaves its pages to the prefix cache.
void Scheduler::release(Request& request) {
  if (request.has_completion()) kv_cache_.share_prefix(request.kv, request.tokens);
  kv_cache_.release(request.kv);
}

void Scheduler::cancel(int64_t id) {
  if (auto node = requests_.extract(id)) release(node.mapped());
}

/// For one that failed, whose pages no other may use.
void Scheduler::discard(int64_t id) {
  if (auto node = requests_.extract(id)) kv_cache_.release(node.mapped().kv);
}

/// Takes pages from the youngest requests, which later compute again what the prefix cache has lost
/// by then. The oldest can always finish, since the pools hold a whole context.
template <class Condition>
bool Scheduler::preempt_until(int64_t id, const Condition& enough) {
  if (enough()) return true;
  for (auto& [other, request] : requests_) kv_cache_.slide(request.kv, 0);
  for (auto victim = requests_.rbegin(); !enough(); ++victim) {
    if (victim->first == id) return false;
    release(victim->second);
  }
  return true;
}

int64_t Scheduler::reserve(int64_t id, Request& request, int64_t tokens) {
  if (kv_cache_.reserve(request.kv, tokens) == tokens) return tokens;
  kv_cache_.slide(request.kv, 0);
  preempt_until(id, [&] { return kv_cache_.reserve(request.kv, tokens) > 0; });
  return kv_cache_.reserve(request.kv, tokens);
}

/// Prompts go in order, so that each can use the pages of those before it. But a far shorter one
/// may take half of a step.
Scheduler::Budget Scheduler::plan_budget() {
  int64_t decoding = 0;
  const Request* first = nullptr;
  const Request* shortest = nullptr;
  Budget budget;
  for (int64_t seen = 0; auto& [id, request] : requests_) {
    if (seen++ == admitted()) break;
    suspect_ = id;
    if (!request.is_decoding()) {
      kv_cache_.match_prefix(request.kv,
                             std::span(request.tokens).first(request.first_output() + 1));
    }
    if (request.is_decoding()) {
      ++decoding;
    } else if (first == nullptr) {
      first = &request;
    } else if (request.pending() < (shortest ? shortest->pending() : first->pending() / 4)) {
      shortest = &request;
      budget.overtaker = id;
    }
  }
  if (first == nullptr) {
    budget.drafts = speculates_ ? kFreeTokens / std::max<int64_t>(decoding, 1) - 1 : 0;
    return budget;
  }
  budget.outputs = Batch::kMaxOutputs - admitted();
  budget.prompts =
      std::min(chunks_.tokens(first->kv.length, decoding), Batch::kMaxTokens - decoding);
  if (shortest != nullptr) {
    budget.overtaker_tokens = std::min(shortest->pending(), budget.prompts / 2);
    budget.prompts -= budget.overtaker_tokens;
  }
  return budget;
}

int64_t Scheduler::plan_decode(int64_t id, Request& request, int64_t drafts) {
  request.draft.assign(1, request.tokens.back());
  if (!request.is_forced()) {
    request.drafter.propose(request.tokens, std::min(drafts, request.limit - request.length() - 1),
                            request.draft);
  }
  request.draft.resize(reserve(id, request, std::ssize(request.draft)));
  return std::ssize(request.draft);
}

int64_t Scheduler::plan_prefill(int64_t id, Request& request, Budget& budget) {
  request.draft.clear();
  int64_t& allowed = budget.overtaker == id ? budget.overtaker_tokens : budget.prompts;
  if (allowed == 0) return 0;
  // One that could not finish would only lose its pages again, and those after it wait their turn.
  if (!preempt_until(id, [&] { return kv_cache_.could_reach(request.kv, request.length()); })) {
    return allowed = 0;
  }
  const int64_t to_first_output = request.first_output() + 1 - request.kv.length;
  const int64_t tokens = reserve(
      id, request, std::min({allowed, request.pending(), to_first_output + budget.outputs}));
  budget.outputs -= std::max<int64_t>(tokens - to_first_output, 0);
  allowed -= tokens;
  return tokens;
}

const Batch& Scheduler::schedule() {
  scheduled_.clear();
  Budget budget = plan_budget();
  for (int64_t seen = 0; auto& [id, request] : requests_) {
    if (seen++ == admitted()) break;
    suspect_ = id;
    const bool full = request.length() == request.limit && !request.is_reporting();
    const int64_t tokens = full                    ? 0
                           : request.is_decoding() ? plan_decode(id, request, budget.drafts)
                                                   : plan_prefill(id, request, budget);
    // Should the oldest ever lack room, it fails, and does not stall the others.
    if (tokens > 0 || full || seen == 1) scheduled_.push_back({id, tokens});
  }

  std::ranges::sort(scheduled_, {},
                    [](const Scheduled& part) { return std::pair(part.tokens, part.id); });
  batch_.clear();
  for (Scheduled& part : scheduled_) {
    suspect_ = part.id;
    const Request& request = requests_.at(part.id);
    const int64_t cached = request.kv.length;
    const int64_t outputs = std::max<int64_t>(cached + part.tokens - request.first_output(), 0);
    part.report.reserve(outputs + 1);
    if (part.tokens == 0) continue;
    part.outputs = Range{0, outputs}.shift(batch_.outputs());
    batch_.add(request.is_decoding() ? request.draft
                                     : std::span(request.tokens).subspan(cached, part.tokens),
               cached, request.kv.pages, outputs);
  }
  return batch_;
}

/// Requests sample in parallel, but for those whose constraint expects the caller's thread.
void Scheduler::sample(std::span<float> logits, int64_t vocabulary) {
  const auto take_outputs = [&](Scheduled& part, bool constrained) {
    Request& request = requests_.at(part.id);
    if (request.sampler.is_constrained() != constrained) return;
    const auto own =
        logits.subspan(part.outputs.begin * vocabulary, part.outputs.size() * vocabulary);
    try {
      part.accepted = request.take_outputs(part.id, part.tokens, own, vocabulary, part.report);
    } catch (const std::bad_alloc&) {
      part.report.push_back({.id = part.id, .finish = Finish::kOutOfMemory});
    }
  };
  {
    const InterruptScope never(
        []() noexcept { return false; });  // a step counts whole or not at all
    cpu::parallel_each(std::ssize(scheduled_), vocabulary,
                       [&](int64_t index) { take_outputs(scheduled_[index], false); });
  }
  for (Scheduled& part : scheduled_) take_outputs(part, true);
}

std::vector<Progress> Scheduler::commit(std::span<float> logits, int64_t vocabulary,
                                        double seconds) {
  std::vector<Progress> report;
  report.reserve(scheduled_.size() + batch_.outputs());
  chunks_.observe(batch_, seconds);
  sample(logits, vocabulary);
  for (Scheduled& part : scheduled_) {
    Request& request = requests_.at(part.id);
    kv_cache_.commit(request.kv, part.accepted);
    std::ranges::move(part.report, std::back_inserter(report));
    if (report.back().token && request.length() == request.prompt_length + 1) {
      kv_cache_.share_prefix(request.kv, request.tokens);
    }
    const Finish finish = report.back().finish;
    if (finish == Finish::kStop || finish == Finish::kLength) cancel(part.id);
    if (finish != Finish::kNone) discard(part.id);
  }
  return report;
}

EngineLoad Scheduler::load() const {
  EngineLoad load;
  for (const auto& [id, request] : requests_)
    ++(request.kv.length > 0 ? load.running : load.waiting);
  for (const PagePool& pool : kv_cache_.pools()) {
    load.pages += pool.used() + pool.available();
    load.used_pages += pool.used();
    load.evictable_pages += pool.evictable();
  }
  return load;
}

std::vector<Progress> Scheduler::fail_step() {
  if (!requests_.contains(suspect_)) return {};
  discard(suspect_);
  return {{.id = suspect_, .finish = Finish::kOutOfMemory}};
}

}  // namespace foveal::engine
