#include "engine/drafters/speculator.hpp"

namespace foveal::engine {
namespace {

constexpr int64_t kMostDepth = 15;
constexpr double kLeastProbability = 0.05;  // of a trunk that is worth extending

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

void Speculator::plan(Requests requests) {
  if (!ngrams_ && !neural_) return;
  requests_ = std::ssize(requests);
  if (fixed_depth_ == 0 && !costs_.knows(requests_)) return;  // a plain step is measured first
  token_seconds_ = seconds_per_token(0, 0);
  if (ngrams_) draft_with_ngrams(requests);
  if (neural_) draft_with_network(requests);
  choose_rows(requests);
}

int64_t Speculator::deepest(const Request& request) const {
  if (request.is_forced()) return 0;
  return std::min({fixed_depth_ > 0 ? fixed_depth_ : kMostDepth, kMostDepth,
                   Batch::kMaxOutputs / requests_ - 1, request.limit - request.length() - 1});
}

void Speculator::draft_with_ngrams(Requests requests) {
  for (Request* request : requests) {
    const Draft& draft = request->draft;
    for (int64_t depth = 0; depth == draft.depth() && depth < deepest(*request) &&
                            (fixed_depth_ > 0 || draft.probability() > kLeastProbability);
         ++depth) {
      ngrams_->extend({&request, 1});
    }
  }
}

void Speculator::draft_with_network(Requests requests) {
  const double acceptance = neural_->acceptance.mean();
  std::vector<Request*> drafting;
  int64_t rows = requests_;
  for (Request* request : requests) {
    const Draft& draft = request->draft;
    if (draft.depth() > 0 && draft.trunk[0].probability >= acceptance) {
      rows += std::ranges::count_if(draft.trunk, [](auto& each) { return each.probability > 0.5; });
    } else if (deepest(*request) > 0 && std::isfinite(neural_->seconds_to_catch_up(*request))) {
      drafting.push_back(request);
    }
  }
  if (drafting.empty() || (fixed_depth_ == 0 && !is_worth_starting(drafting))) return;

  idle_seconds_ = 0;
  token_seconds_ = seconds_per_token(acceptance, neural_->seconds(requests_));
  for (Request* request : drafting) request->draft.clear();
  for (int64_t depth = 1; !drafting.empty(); ++depth) {
    neural_->extend(drafting);
    rows += std::ssize(drafting);
    std::erase_if(drafting, [&](const Request* request) {
      const Draft& draft = request->draft;
      return draft.depth() < depth || depth == deepest(*request) ||
             (fixed_depth_ == 0 && draft.probability() < kLeastProbability);
    });
    if (fixed_depth_ == 0 && !is_worth_going_on(drafting, rows)) break;
  }
}

/// With all requests at the best depth, if the network's tokens are accepted at this rate.
double Speculator::seconds_per_token(double acceptance, double pass_seconds) const {
  double best = costs_.seconds(requests_);
  double tokens = 1;
  for (int64_t depth = 1;
       acceptance > 0 && depth <= kMostDepth && depth < Batch::kMaxOutputs / requests_; ++depth) {
    tokens = 1 + acceptance * tokens;
    const double seconds = costs_.seconds((depth + 1) * requests_) + real(depth) * pass_seconds;
    best = std::min(best, seconds / tokens);
  }
  return best / real(requests_);
}

bool Speculator::is_worth_starting(Requests drafting) {
  constexpr int64_t kUsualReply = 128;
  double catching_up = 0;
  int64_t tokens = 0;  // that are to come, if a reply goes on about as long again
  for (const Request* request : drafting) {
    catching_up += neural_->seconds_to_catch_up(*request);
    tokens += std::min(request->limit - request->length(),
                       std::max(request->length() - request->prompt_length, kUsualReply));
  }
  const auto pays_at = [&](double acceptance, double pass_seconds) {
    return real(tokens) * (token_seconds_ - seconds_per_token(acceptance, pass_seconds)) >
           catching_up;
  };
  if (pays_at(neural_->acceptance.mean(), neural_->seconds(requests_))) return true;

  // A drafter that has been failing or slow is tried again, for a small share of the time.
  constexpr double kShare = 0.0075;
  constexpr double kGoodAcceptance = 0.85;
  const double trial = catching_up + neural_->seconds(std::ssize(drafting));
  if (trial > kShare * idle_seconds_ || !pays_at(kGoodAcceptance, 0)) return false;
  neural_->acceptance.doubt();
  return true;
}

/// It looks a few passes ahead, since one more row can cost much and the next ones little.
bool Speculator::is_worth_going_on(Requests drafting, int64_t rows) const {
  const int64_t count = std::ssize(drafting);
  double alive = 0;
  for (const Request* request : drafting) alive += request->draft.probability();
  double gain = costs_.seconds(rows);
  for (int64_t passes = 1; passes <= 4 && count > 0 && rows + passes * count <= Batch::kMaxOutputs;
       ++passes) {
    alive *= neural_->acceptance.mean();
    gain += alive * token_seconds_ - neural_->seconds(count);
    if (gain > costs_.seconds(rows + passes * count)) return true;
  }
  return false;
}

/// Takes the likeliest tokens, as many as pay best. That order puts each after its ancestors.
void Speculator::choose_rows(Requests requests) {
  struct Candidate {
    Request* request;
    const Draft::Token* token;
    double gain;  // in seconds
  };
  std::vector<Candidate> candidates;
  for (const bool leaves : {false, true}) {
    for (Request* request : requests) {
      const double cost = leaves && fixed_depth_ == 0 ? branch_seconds(request->length()) : 0;
      for (const Draft::Token& token : leaves ? request->draft.leaves : request->draft.trunk) {
        candidates.push_back({request, &token, token.probability * token_seconds_ - cost});
      }
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::gain);
  candidates.resize(std::min<int64_t>(std::ssize(candidates), Batch::kMaxOutputs - requests_));
  if (fixed_depth_ == 0) {
    size_t count = 0;
    double gain = costs_.seconds(requests_);
    double best = 0;
    for (size_t taken = 1; taken <= candidates.size(); ++taken) {
      gain += candidates[taken - 1].gain;
      const double net = gain - costs_.seconds(requests_ + static_cast<int64_t>(taken));
      if (net > best) std::tie(best, count) = std::pair(net, taken);
    }
    candidates.resize(count);
  }

  for (const Candidate& each : candidates)
    each.request->draft.verified += !each.token->claim.alternative;
  for (Request* request : requests) {
    request->draft.verified = kv_cache_.reserve(request->kv, request->draft.verified + 1) - 1;
  }
  for (const auto& [request, token, gain] : candidates) {
    Draft& draft = request->draft;
    if (!token->claim.alternative || token->depth >= draft.verified) continue;
    draft.branches.reserve(draft.leaves.size());
    if (kv_cache_.fork(request->kv, request->length() + token->depth))
      draft.branches.push_back(*token);
  }
}

/// Beside its row, a branch copies a page and reads the cache again. That is taken to go as fast
/// as reading the weights.
double Speculator::branch_seconds(int64_t length) const {
  int64_t bytes = footprint_.cache_bytes_read(length);
  for (const Footprint::Pool& pool : footprint_.pools) bytes += 2 * pool.page_bytes;
  return costs_.seconds(1) * real(bytes) / (footprint_.weight_bytes_read(1) + real(bytes) + 1);
}

/// Tokens that were not run count too, as far as the truth is known.
void Speculator::learn(const Draft& draft, std::span<const int64_t> tokens) noexcept {
  const auto wrong = std::ranges::mismatch(draft.trunk, tokens, {}, &Draft::Token::id).in2;
  const int64_t known = std::min(wrong - tokens.begin() + 1, std::ssize(tokens));
  for (const auto* list : {&draft.trunk, &draft.leaves}) {
    for (const Draft::Token& token : *list) {
      if (token.depth < known)
        draft.acceptance->observe(token.claim, token.id == tokens[token.depth]);
    }
  }
}

void Speculator::observe(const Batch& batch, double seconds) noexcept {
  if (batch.size() == 0) return;
  double branches = 0;
  for (const Batch::Sequence& sequence : batch.branches())
    branches += branch_seconds(sequence.cached);
  costs_.observe(batch.size(), std::max(seconds - branches, seconds / 2));
  if (batch.size() == batch.outputs()) idle_seconds_ += seconds;
}

void Speculator::forget(const Request& request) noexcept {
  if (ngrams_) ngrams_->forget(request);
  if (neural_) neural_->forget(request);
}

}  // namespace foveal::engine
