#include "engine/scheduler.hpp"

#include "backends/cpu/parallel.hpp"
#include "core/interrupt.hpp"

namespace foveal::engine {

int64_t Scheduler::submit(Generation&& generation, bool urgent) {
  PromptImages images = images_ ? images_->place(generation) : PromptImages();
  const int64_t id = urgent ? next_urgent_id_-- : next_id_++;
  requests_.try_emplace(id, std::move(generation), context_, kv_cache_.start(), std::move(images));
  return id;
}

/// Offers its pages to later requests, here and in other processes.
void Scheduler::share(Request& request) {
  kv_cache_.share_prefix(request.kv, request.tokens);
  if (!disk_) return;
  disk_->save(request.on_disk, request.kv, std::span(request.tokens).first(request.kv.length),
              DiskCache::Moment::kAtEnd);
}

void Scheduler::release(Request& request) {
  if (request.has_completion()) share(request);
  kv_cache_.release(request.kv);
  request.on_disk.is_restored = false;
}

void Scheduler::cancel(int64_t id) {
  if (const auto found = requests_.find(id); found != requests_.end()) release(found->second);
  discard(id);
}

/// Alone, this is for one that failed, whose pages no other may use.
void Scheduler::discard(int64_t id) {
  const auto node = requests_.extract(id);
  if (!node) return;
  kv_cache_.release(node.mapped().kv);
  speculator_.forget(node.mapped());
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

int64_t Scheduler::reserve(int64_t id, Request& request, int64_t tokens, int64_t least) {
  if (kv_cache_.reserve(request.kv, tokens) == tokens) return tokens;
  kv_cache_.slide(request.kv, 0);
  preempt_until(id, [&] { return kv_cache_.reserve(request.kv, tokens) >= least; });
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
    budget.drafts = true;
    return budget;
  }
  budget.outputs = Batch::kMaxOutputs - admitted();
  budget.rows = Batch::kMaxTokens - decoding;
  budget.prompts = std::min(chunks_.tokens(first->kv.length, decoding), budget.rows);
  budget.tower_deadline = ImageEncoder::Clock::now() +
                          std::chrono::round<ImageEncoder::Clock::duration>(
                              std::chrono::duration<double>(ChunkBudget::tower_seconds(decoding)));
  if (shortest != nullptr) {
    budget.overtaker_tokens = std::min(shortest->pending(), budget.prompts / 2);
    budget.prompts -= budget.overtaker_tokens;
  }
  return budget;
}

void Scheduler::plan_drafts() {
  std::vector<Request*> decoding;
  for (const Scheduled& part : scheduled_) {
    if (part.tokens > 0) decoding.push_back(&requests_.at(part.id));
  }
  if (decoding.empty()) return;
  speculator_.plan(decoding);
  for (Scheduled& part : scheduled_) part.tokens += requests_.at(part.id).draft.verified;
}

/// A chunk stops before an image that the tower has not finished, and takes a span whole or not at
/// all.
int64_t Scheduler::fit_images(Request& request, int64_t tokens, Budget& budget) {
  const int64_t begin = request.kv.length;
  for (const auto& image : request.images.within({begin, begin + tokens})) {
    const int64_t before = std::max<int64_t>(image->tokens.begin - begin, 0);
    const int64_t whole = request.images.span_at(begin + before).end - begin;
    if (whole > budget.rows) return before;
    if (!images_->encode(image, budget.tower_deadline)) {
      request.awaits_image = true;
      if (budget.awaited == nullptr) budget.awaited = image.get();
      return before;
    }
    tokens = std::max(tokens, whole);
  }
  return tokens;
}

int64_t Scheduler::plan_prefill(int64_t id, Request& request, Budget& budget) {
  int64_t& allowed = budget.overtaker == id ? budget.overtaker_tokens : budget.prompts;
  allowed = std::min(allowed, budget.rows);
  // One that has the same image waits for the pages of the first.
  if (allowed <= 0 || (budget.awaited && request.images.has(budget.awaited->salt))) return 0;
  // One that could not finish would only lose its pages again, and those after it wait their turn.
  if (!preempt_until(id, [&] { return kv_cache_.could_reach(request.kv, request.length()); })) {
    return allowed = 0;
  }
  if (disk_) {
    disk_->restore(request.on_disk, request.kv,
                   std::span(request.tokens).first(request.first_output() + 1));
  }
  const int64_t to_first_output = request.first_output() + 1 - request.kv.length;
  const int64_t begin = request.kv.length;
  int64_t tokens = fit_images(
      request, std::min({allowed, request.pending(), to_first_output + budget.outputs}), budget);
  if (tokens == 0) return 0;
  request.awaits_image = false;
  const int64_t least = std::max<int64_t>(request.images.span_at(begin).end - begin, 1);
  tokens = reserve(id, request, tokens, least);
  tokens = std::max<int64_t>(request.images.span_at(begin + tokens).begin - begin, 0);
  budget.rows -= tokens;
  budget.outputs -= std::max<int64_t>(tokens - to_first_output, 0);
  allowed -= tokens;
  return tokens;
}

const Batch& Scheduler::schedule() {
  for (const Scheduled& part : scheduled_) {  // of a batch that may have been abandoned
    const auto found = requests_.find(part.id);
    if (found == requests_.end()) continue;
    found->second.draft.clear();
    kv_cache_.drop_branches(found->second.kv);
  }
  scheduled_.clear();
  Budget budget = plan_budget();
  for (int64_t seen = 0; auto& [id, request] : requests_) {
    if (seen++ == admitted()) break;
    suspect_ = id;
    request.awaits_image = false;
    const bool full = request.length() == request.limit && !request.is_reporting();
    const int64_t tokens = full                    ? 0
                           : request.is_decoding() ? reserve(id, request, 1)
                                                   : plan_prefill(id, request, budget);
    // Should the oldest ever lack room, it fails, and does not stall the others.
    if (tokens > 0 || full || seen == 1 || request.awaits_image) scheduled_.push_back({id, tokens});
  }
  for (const Scheduled& part : scheduled_) {
    Request& request = requests_.at(part.id);
    // After a hit in the prefix cache it is unknown, which only makes one key of a draft head poor.
    const bool known = request.hidden_length == request.kv.length && !request.hidden.empty();
    if (speculator_.reads_hidden() && !known) request.hidden.assign(width_, 0);
  }
  if (budget.drafts) plan_drafts();
  std::ranges::sort(scheduled_, {},
                    [](const Scheduled& part) { return std::pair(part.tokens, part.id); });
  build_batch();
  if (draws_on_device_) plan_draws();
  return batch_;
}

void Scheduler::build_batch() {
  batch_.clear();
  batch_.wants_hidden = speculator_.reads_hidden();
  for (Scheduled& part : scheduled_) {
    suspect_ = part.id;
    const Request& request = requests_.at(part.id);
    const int64_t cached = request.kv.length;
    const int64_t outputs = std::max<int64_t>(cached + part.tokens - request.first_output(), 0);
    part.report.reserve(outputs + 1);
    if (part.tokens == 0) continue;
    part.outputs = Range{0, outputs}.shift(batch_.outputs());
    ids_.clear();
    for (int64_t index = cached; index < cached + part.tokens; ++index)
      ids_.push_back(request.token_at(index));
    batch_.add(ids_, cached, request.kv.pages,
               std::max<int64_t>(outputs, batch_.wants_hidden ? 1 : 0));
    request.images.apply(batch_);
    batch_.recall([&](int64_t index) { return request.token_at(index); });
    batch_.previous.insert(batch_.previous.end(), request.hidden.begin(), request.hidden.end());
    part.last_output = batch_.outputs() - 1;
  }
  for (int64_t trunk = 0; Scheduled& part : scheduled_) {
    if (part.tokens == 0) continue;
    const Request& request = requests_.at(part.id);
    part.first_branch_output = batch_.outputs();
    for (size_t index = 0; const Draft::Token& leaf : request.draft.branches) {
      batch_.add({&leaf.id, 1}, request.length() + leaf.depth, request.kv.branches[index++].pages,
                 1, trunk);
      request.images.apply(batch_);
    }
    ++trunk;
  }
}

/// The token of a row counts only if the draft was right up to there, so each is drawn as if it
/// was.
void Scheduler::plan_draws() {
  const auto needs_logits = [&](const Scheduled& part) {
    return requests_.at(part.id).needs_logits();
  };
  if (std::ranges::any_of(scheduled_, needs_logits)) return;
  const auto follow_trunk = [&](const Request& request, int64_t depth) {
    ids_.clear();
    for (int64_t index = 0; index < depth; ++index) ids_.push_back(request.draft.trunk[index].id);
  };
  for (const Scheduled& part : scheduled_) {
    const Request& request = requests_.at(part.id);
    for (int64_t row = part.outputs.begin; part.tokens > 0 && row <= part.last_output; ++row) {
      follow_trunk(request, row - part.outputs.begin);
      request.sampler.plan(ids_, batch_.draws);
    }
  }
  for (const Scheduled& part : scheduled_) {
    if (part.tokens == 0) continue;
    const Request& request = requests_.at(part.id);
    for (const Draft::Token& leaf : request.draft.branches) {
      follow_trunk(request, leaf.depth);
      ids_.push_back(leaf.id);
      request.sampler.plan(ids_, batch_.draws);
    }
  }
}

/// Requests sample in parallel, but for those whose constraint expects the caller's thread.
void Scheduler::sample(std::span<float> logits, int64_t vocabulary) {
  const bool drawn = !batch_.draws.rows.empty();
  if (drawn) vocabulary = 1;
  const auto take_outputs = [&](Scheduled& part, bool constrained) {
    Request& request = requests_.at(part.id);
    if (request.sampler.is_constrained() != constrained) return;
    request.is_drawn = drawn;
    const auto own =
        logits.subspan(part.outputs.begin * vocabulary, part.outputs.size() * vocabulary);
    try {
      part.accepted = request.take_outputs(part.id, part.tokens, own,
                                           logits.subspan(part.first_branch_output * vocabulary),
                                           vocabulary, part.report);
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

void Scheduler::keep_hidden(const Scheduled& part, Request& request,
                            std::span<const float> hidden) const {
  const auto [tokens, branch] = part.accepted;
  if (hidden.empty() || tokens == 0) return;
  const int64_t row = branch ? part.first_branch_output + static_cast<int64_t>(*branch)
                             : part.last_output - (part.tokens - tokens);
  std::ranges::copy(hidden.subspan(row * width_, width_), request.hidden.begin());
  request.hidden_length = request.kv.length;
}

/// Before the step is committed, when windows still hold all of its pages.
void Scheduler::save(const Scheduled& part, Request& request) const {
  if (part.report.back().finish == Finish::kNotFinite) return disk_->forget(request.on_disk);
  // A branch has its page elsewhere until then.
  const int64_t length = request.kv.length + (part.accepted.branch ? 0 : part.accepted.tokens);
  using enum DiskCache::Moment;
  disk_->save(request.on_disk, request.kv, std::span(request.tokens).first(length),
              length <= request.prompt_length ? kInPrompt : kInReply);
}

std::vector<Progress> Scheduler::commit(std::span<float> logits, std::span<const float> hidden,
                                        int64_t vocabulary, double seconds) {
  std::vector<Progress> report;
  report.reserve(scheduled_.size() + batch_.outputs());
  chunks_.observe(batch_, seconds);
  sample(logits, vocabulary);
  speculator_.observe(batch_, seconds);
  for (Scheduled& part : scheduled_) {
    Request& request = requests_.at(part.id);
    if (disk_) save(part, request);
    request.images.release(Range{0, part.accepted.tokens}.shift(request.kv.length));
    kv_cache_.commit(request.kv, part.accepted.tokens, part.accepted.branch);
    keep_hidden(part, request, hidden);
    Speculator::learn(request.draft, std::span(request.tokens).last(part.accepted.tokens));
    std::ranges::move(part.report, std::back_inserter(report));
    if (report.back().token && request.length() == request.prompt_length + 1) {
      share(request);
    }
    const Finish finish = report.back().finish;
    if (finish == Finish::kStop || finish == Finish::kLength) cancel(part.id);
    if (finish != Finish::kNone) discard(part.id);
  }
  return report;
}

EngineLoad Scheduler::load() const {
  EngineLoad load{.encoded_images = images_ ? images_->encoded() : 0};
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
