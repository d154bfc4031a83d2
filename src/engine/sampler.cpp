#include "engine/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"

namespace foveal::engine {
namespace {

struct Candidate {
  float weight;  // 1 for the likeliest
  int32_t token;

  /// Likelier first, and the lower id among equals.
  bool operator<(const Candidate& other) const {
    return weight != other.weight ? weight > other.weight : token < other.token;
  }
};

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

void drop_below(std::vector<Candidate>& candidates, double least) {
  std::erase_if(candidates, [least](Candidate candidate) { return candidate.weight < least; });
}

/// Keeps the fewest candidates that hold `share` of the weight.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_weight(candidates);
  // Those below this weight cannot sum to what is left out, so they need no sorting.
  drop_below(candidates, (1 - share) * total / static_cast<double>(candidates.size()));
  std::sort(candidates.begin(), candidates.end());
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < share * total; ++kept) {
    sum += candidates[kept].weight;
  }
  candidates.resize(kept);
}

}  // namespace

void check_sampling(const Sampling& sampling) {
  const auto check = [](const char* name, double value, bool holds, const char* needed) {
    require(holds && std::isfinite(value), name, " is ", value, ", but must be ", needed);
  };
  const auto& [repetition, presence, frequency, temperature, top_k, top_p, min_p, seed] = sampling;
  check("repetition_penalty", repetition, repetition >= 1e-3 && repetition <= 1e3,
        "from 0.001 to 1000");
  check("presence_penalty", presence, std::abs(presence) <= 1e3, "from -1000 to 1000");
  check("frequency_penalty", frequency, std::abs(frequency) <= 1e3, "from -1000 to 1000");
  check("temperature", temperature, temperature >= 0, "a finite number, 0 or more");
  check("top_p", top_p, top_p > 0 && top_p <= 1, "above 0 and at most 1");
  check("min_p", min_p, min_p >= 0 && min_p <= 1, "from 0 to 1");
  require(top_k >= 0, "top_k is ", top_k, ", but must be 1 or more, or 0 for no limit");
}

Score score_of(int64_t token, std::span<const float> logits, int64_t likeliest) {
  Score score;
  auto& best = score.likeliest;
  float top = logits[0];
  for (int64_t index = 0; const float logit : logits) {
    top = std::max(top, logit);
    if (std::ssize(best) < likeliest || (likeliest > 0 && logit > best.back().second)) {
      const auto place = std::ranges::find_if(best, [&](auto each) { return each.second < logit; });
      best.emplace(place, index, logit);
      best.resize(std::min(std::ssize(best), likeliest));
    }
    ++index;
  }
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - top);
  const auto shift = static_cast<float>(std::log(total));
  score.logprob = logits[token] - top - shift;
  for (auto& each : best) each.second = each.second - top - shift;
  return score;
}

Sampler::Sampler(const Generation& generation)
    : sampling_(generation.sampling),
      logit_bias_(generation.logit_bias),
      allowed_tokens_(generation.allowed_tokens),
      random_(sampling_.seed ? *sampling_.seed : std::random_device()()) {
  if (sampling_.repetition_penalty == 1) return;
  for (const int64_t token : generation.prompt) uses_.emplace(token, 0);
}

std::optional<int64_t> Sampler::next(std::span<float> logits) {
  for (const auto& [token, bias] : logit_bias_) logits[token] += static_cast<float>(bias);
  penalize(logits);
  if (allowed_tokens_) forbid(logits);
  float top = -std::numeric_limits<float>::infinity();
  int64_t token = 0;
  for (int64_t index = 0; index < std::ssize(logits); ++index) {
    if (logits[index] <= top) [[likely]]
      continue;
    if (std::isnan(logits[index])) return std::nullopt;
    top = logits[index];
    token = index;
  }
  if (std::isinf(top)) return std::nullopt;
  return force(sampling_.temperature > 0 ? draw(logits, top) : token, logits);
}

std::optional<int64_t> Sampler::force(int64_t token, std::span<const float> logits) {
  if (!std::isfinite(logits[token])) return std::nullopt;
  ++uses_[token];
  return last_ = token;
}

void Sampler::forbid(std::span<float> logits) const {
  std::vector<uint8_t> bits = allowed_tokens_(last_);
  bits.resize(logits.size() / 8 + 1);
  for (size_t token = 0; token < logits.size(); ++token) {
    if ((bits[token / 8] >> token % 8 & 1) == 0) logits[token] = -INFINITY;
  }
}

void Sampler::penalize(std::span<float> logits) const {
  const double repetition = sampling_.repetition_penalty;
  for (const auto& [token, uses] : uses_) {
    double logit = logits[token] < 0 ? logits[token] * repetition : logits[token] / repetition;
    if (uses > 0) {
      logit -= sampling_.presence_penalty + sampling_.frequency_penalty * static_cast<double>(uses);
    }
    logits[token] = static_cast<float>(logit);
  }
}

int64_t Sampler::draw(std::span<const float> logits, float top) {
  const auto rate = static_cast<float>(std::clamp(1 / sampling_.temperature, 1e-5, 1e30));
  std::vector<Candidate> candidates(logits.size());
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    candidates[token] = {logits[token], token};
  }
  if (sampling_.top_k > 0 && sampling_.top_k < std::ssize(candidates)) {
    std::partial_sort(candidates.begin(), candidates.begin() + sampling_.top_k, candidates.end());
    candidates.resize(sampling_.top_k);
  }
  for (Candidate& candidate : candidates)
    candidate.weight = std::exp((candidate.weight - top) * rate);
  if (sampling_.top_p < 1) keep_nucleus(candidates, sampling_.top_p);
  drop_below(candidates, std::max<double>(sampling_.min_p, std::numeric_limits<float>::min()));

  // Standard distributions differ between libraries; a seed must not.
  double left = std::ldexp(static_cast<double>(random_() >> 11), -53) * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace foveal::engine
