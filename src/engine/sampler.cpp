#include "engine/sampler.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/error.hpp"
#include "engine/distribution.hpp"

namespace foveal::engine {
namespace {

/// Output `index` of the SplitMix64 generator.
uint64_t split_mix(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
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

Sampler::Sampler(const Generation& generation)
    : sampling_(generation.sampling),
      logit_bias_(generation.logit_bias),
      allowed_tokens_(generation.allowed_tokens),
      seed_(split_mix(sampling_.seed ? *sampling_.seed : std::random_device()(), 0)) {
  if (sampling_.repetition_penalty == 1) return;
  for (const int64_t token : generation.prompt) uses_.emplace(token, 0);
}

std::optional<int64_t> Sampler::next(std::span<float> logits) {
  bias_and_penalize(logits);
  if (allowed_tokens_) forbid(logits);
  const Distribution distribution(logits, maxima_);
  if (!distribution.exists()) return std::nullopt;
  return force(choose(distribution, 0), logits);
}

int64_t Sampler::choose(const Distribution& distribution, int64_t ahead) const {
  return is_random() ? distribution.draw(sampling_, split_mix(seed_, chosen_ + ahead))
                     : distribution.likeliest();
}

std::vector<Sampler::Choice> Sampler::guess(std::span<float> logits, int64_t ahead) {
  constexpr size_t kMostChoices = 3;
  bias_and_penalize(logits);
  std::vector<Choice> choices;
  for (float left = 1; left > 0.05F && choices.size() < kMostChoices;) {
    const Distribution distribution(logits, maxima_);
    if (!distribution.exists()) break;
    const int64_t token = choose(distribution, ahead);
    choices.push_back({token, left * std::exp(distribution.score(token, 0).logprob)});
    left -= choices.back().confidence;
    logits[token] = -INFINITY;
  }
  return choices;
}

std::optional<int64_t> Sampler::force(int64_t token, std::span<const float> logits) {
  return std::isfinite(logits[token]) ? take(token) : std::nullopt;
}

/// WebGPU promises no infinity.
bool Sampler::can_plan() const {
  return !is_constrained() &&
         std::ranges::all_of(logit_bias_, [](auto& each) { return each.second >= -1e30; });
}

void Sampler::plan(std::span<const int64_t> ahead, Draws& draws) const {
  std::map<int64_t, LogitEdit> edits;
  for (const auto& [token, bias] : logit_bias_) edits[token].bias = static_cast<float>(bias);
  const auto penalize = [&](int64_t token, int64_t uses) {
    LogitEdit& edit = edits[token];
    edit.repetition = static_cast<float>(sampling_.repetition_penalty);
    edit.penalty = static_cast<float>(penalty_for(uses + std::ranges::count(ahead, token)));
  };
  for (const int64_t token : penalizes() ? ahead : ahead.first(0)) penalize(token, 0);
  for (const auto& [token, uses] : uses_) penalize(token, uses);

  const uint64_t key = split_mix(seed_, chosen_ + ahead.size());
  Draw& draw = draws.rows.emplace_back(
      Draw{.key = {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
           .top_p = static_cast<float>(sampling_.top_p)});
  if (is_random()) {
    constexpr double kMostDepth = 64;  // in powers of two, which no noise makes up for
    draw.rate = rate_at(sampling_.temperature);
    draw.depth = static_cast<float>(std::min(-std::log2(sampling_.min_p), kMostDepth) / draw.rate);
  }
  if (sampling_.top_k > 0)
    draw.top_k = static_cast<int32_t>(std::min<int64_t>(sampling_.top_k, INT32_MAX));
  draw.first_edit = static_cast<int32_t>(draws.edits.size());
  for (const auto& [token, edit] : edits)
    draws.edits.emplace_back(edit).token = static_cast<int32_t>(token);
  draw.end_edit = static_cast<int32_t>(draws.edits.size());
}

std::optional<int64_t> Sampler::take(int64_t token) {
  if (token < 0) return std::nullopt;
  if (penalizes()) ++uses_[token];
  ++chosen_;
  return last_ = token;
}

Score Sampler::score(int64_t token, std::span<const float> logits, int64_t likeliest) {
  const Distribution distribution(logits, maxima_);
  return distribution.exists() ? distribution.score(token, likeliest) : Score{NAN};
}

bool Sampler::penalizes() const {
  return sampling_.repetition_penalty != 1 || sampling_.presence_penalty != 0 ||
         sampling_.frequency_penalty != 0;
}

double Sampler::penalty_for(int64_t uses) const {
  if (uses == 0) return 0;
  return sampling_.presence_penalty + sampling_.frequency_penalty * static_cast<double>(uses);
}

void Sampler::forbid(std::span<float> logits) const {
  std::vector<uint8_t> bits = allowed_tokens_(last_);
  bits.resize(logits.size() / 8 + 2);
  cpu::logit_kernels().forbid(bits.data(), std::ssize(logits), logits.data());
}

void Sampler::bias_and_penalize(std::span<float> logits) const {
  for (const auto& [token, bias] : logit_bias_) {
    if (token < std::ssize(logits)) logits[token] += static_cast<float>(bias);
  }
  const double repetition = sampling_.repetition_penalty;
  for (const auto& [token, uses] : uses_) {
    if (token >= std::ssize(logits)) continue;
    const double logit =
        logits[token] < 0 ? logits[token] * repetition : logits[token] / repetition;
    logits[token] = static_cast<float>(logit - penalty_for(uses));
  }
}

}  // namespace foveal::engine
