#include "backends/cpu/moe.hpp"

#include <cmath>
#include <limits>
#include <numeric>

namespace foveal::cpu {
namespace {

constexpr float kTaken = -std::numeric_limits<float>::infinity();

/// Removes the best rank, the first among equals, and gives its place.
int64_t take_best(std::span<float> ranks) {
  const auto best = std::ranges::max_element(ranks);
  *best = kTaken;
  return best - ranks.begin();
}

void drop_groups(std::span<float> ranks, const Routing& routing, std::span<float> group_ranks) {
  const size_t size = ranks.size() / group_ranks.size();
  for (size_t group = 0; group < group_ranks.size(); ++group) {
    std::array best{kTaken, kTaken};
    for (const float rank : ranks.subspan(group * size, size)) {
      best = {std::max(best[0], rank), std::max(best[1], std::min(best[0], rank))};
    }
    group_ranks[group] = routing.bias && size > 1 ? best[0] + best[1] : best[0];
  }
  for (int64_t kept = 0; kept < routing.kept_groups; ++kept) take_best(group_ranks);
  for (size_t group = 0; group < group_ranks.size(); ++group) {
    if (group_ranks[group] != kTaken) std::ranges::fill(ranks.subspan(group * size, size), kTaken);
  }
}

}  // namespace

/// `scratch` has room for three floats for each expert.
void MoeLayer::route(const float* logits, int64_t count, const Routing& routing,
                     const int32_t* fixed, float* scratch, Choice* choices) {
  const std::span<float> scores(scratch, count);
  const std::span<float> ranks(scratch + count, count);
  const float top = *std::max_element(logits, logits + count);
  std::transform(logits, logits + count, scores.begin(), [&](float logit) {
    if (routing.scoring == Routing::kSoftmax) return std::exp(logit - top);
    if (routing.scoring == Routing::kSigmoid) return 1 / (1 + std::exp(-logit));
    return std::sqrt(std::max(logit, 0.0F) + std::log1p(std::exp(-std::abs(logit))));
  });
  const float sum = routing.scoring != Routing::kSoftmax
                        ? 1
                        : std::accumulate(scores.begin(), scores.end(), 0.0F);
  const auto* bias = static_cast<const float*>(routing.bias.data);
  for (int64_t expert = 0; expert < count; ++expert) {
    scores[expert] /= sum;
    ranks[expert] = scores[expert] + (bias == nullptr ? 0 : bias[expert]);
  }
  if (routing.kept_groups < routing.groups) {
    drop_groups(ranks, routing, {scratch + 2 * count, static_cast<size_t>(routing.groups)});
  }
  float total = 1e-20F;
  for (Choice& choice : std::span(choices, routing.chosen)) {
    choice.expert = fixed == nullptr ? take_best(ranks) : *fixed++;
    choice.weight = scores[choice.expert];
    total += choice.weight;
  }
  for (Choice& choice : std::span(choices, routing.chosen)) {
    choice.weight *= routing.normalized ? routing.scale / total : routing.scale;
    if (routing.expert_scales) choice.weight *= *floats_of(routing.expert_scales, choice.expert);
  }
}

void MoeLayer::group(const Experts& experts) {
  const Rank rank = experts.rank;
  rows_.assign(experts.down.size(), {});
  for (const Choice& choice : choices_) {
    if (rank.is_dealt(choice.expert)) ++rows_[choice.expert / rank.count].end;
  }
  int64_t total = 0;
  for (Range& rows : rows_) {
    const int64_t count = rows.end;
    rows = {total, total};
    total += count;
  }
  tokens_.resize(total);
  for (int64_t index = 0; index < std::ssize(choices_); ++index) {
    Choice& choice = choices_[index];
    if (!rank.is_dealt(choice.expert)) continue;
    choice.row = rows_[choice.expert / rank.count].end++;
    tokens_[choice.row] = index / experts.routing.chosen;
  }
}

void MoeLayer::start_gemm(const WeightsList& weights, float* out) {
  gemm_.clear();
  const int64_t width = weights[0]->outputs;
  for (size_t expert = 0; expert < weights.size(); ++expert) {
    const Range rows = rows_[expert];
    if (!rows.empty()) gemm_.add(*weights[expert], rows, out + rows.begin * width, width, false);
  }
}

void MoeLayer::add(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out) {
  const int64_t tokens = x.shape[0];
  const int64_t count = logits.shape[1];
  const int64_t chosen = experts.routing.chosen;
  const int64_t rows = tokens * chosen;
  const int64_t inner = experts.down[0]->inputs;
  const int64_t width = experts.down[0]->outputs;
  auto* hidden = scratch_.reserve<float>(std::max(tokens * 3 * count, rows * (inner + width)));
  float* results = hidden + rows * inner;

  choices_.resize(rows);
  parallel_each(tokens, 32 * count, [&](int64_t token) {
    const auto* fixed = static_cast<const int32_t*>(experts.routing.fixed.data);
    route(floats_of(logits, token), count, experts.routing,
          fixed == nullptr ? nullptr : fixed + token * chosen, hidden + token * 3 * count,
          &choices_[token * chosen]);
  });
  group(experts);
  if (tokens_.empty()) return;
  start_gemm(experts.gate_and_up, hidden);
  gemm_.run(std::ssize(tokens_), [&](int64_t row) { return floats_of(x, tokens_[row]); }, {});
  start_gemm(experts.down, results);
  gemm_.run(std::ssize(tokens_), [&](int64_t row) { return hidden + row * inner; }, {});

  const TokenKernels& kernels = token_kernels();
  parallel_each(tokens, chosen * width, [&](int64_t token) {
    for (const Choice& choice : std::span(choices_).subspan(token * chosen, chosen)) {
      if (!experts.rank.is_dealt(choice.expert)) continue;
      kernels.add_scaled(results + choice.row * width, choice.weight, width, floats_of(out, token));
    }
  });
}

}  // namespace foveal::cpu
