#include "engine/distribution.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "core/arithmetic.hpp"

namespace foveal::engine {

using cpu::kLogitBlock;
using cpu::RankCut;

float rate_at(double temperature) {
  return std::numbers::log2e_v<float> * static_cast<float>(std::clamp(1 / temperature, 1e-5, 1e30));
}

Distribution::Distribution(std::span<const float> logits, std::vector<float>& maxima) {
  const int64_t size = std::ssize(logits);
  maxima.resize(ceil_div(size, kLogitBlock));
  const float top = kernels_.find_maxima(logits.data(), size, maxima.data());
  row_ = {logits.data(), size, maxima.data(), top, std::numbers::log2e_v<float>};
}

bool Distribution::exists() const { return std::isfinite(row_.top); }

int32_t Distribution::likeliest() const { return find(row_.top, 0); }

int32_t Distribution::find(float logit, int64_t skipped) const {
  for (int32_t token = 0;; ++token) {
    while (token % kLogitBlock == 0 && row_.maxima[token / kLogitBlock] < logit) {
      token += kLogitBlock;
    }
    if (row_.logits[token] == logit && skipped-- == 0) return token;
  }
}

/// Bisects between logits that occur. Above the bulk of them, a pass reads only a few blocks.
RankCut Distribution::keep_likeliest(int64_t count) const {
  if (count >= row_.size) return {};
  // The last one kept has a logit from `low` to `high`, and `above` tokens have more than `high`.
  float low = -INFINITY;
  float high = row_.top;
  int64_t above = 0;
  for (float reach = 1; low < high; reach *= 2) {
    float pivot = std::isfinite(low) ? std::midpoint(low, high) : high - reach;
    if (pivot >= high) pivot = low;
    const cpu::LogitPartition found = kernels_.partition(row_, pivot);
    if (found.above == count) return {found.least_above, INT32_MAX};
    if (found.above > count) {
      low = found.least_above;
    } else {
      high = found.greatest_other;
      above = found.above;
    }
  }
  return std::isfinite(high) ? RankCut{high, find(high, count - above - 1) + 1} : RankCut{};
}

int32_t Distribution::draw(const Sampling& sampling, uint64_t key) const {
  cpu::LogitRow row = row_;
  row.rate = rate_at(sampling.temperature);
  const RankCut top_k = sampling.top_k > 0 ? keep_likeliest(sampling.top_k) : RankCut{};
  const auto least = static_cast<float>(row.top + std::log2(sampling.min_p) / row.rate);
  const int32_t first = likeliest();
  int32_t token =
      kernels_.gumbel_max(row, least > top_k.logit ? RankCut{least, INT32_MAX} : top_k, key, first);
  if (sampling.top_p == 1 || token == first) return token;

  // A token outside the nucleus rules out all that rank after it, and the same noise draws again.
  const double nucleus = sampling.top_p * kernels_.total_weight(row, top_k);
  while (token != first) {
    const RankCut likelier{row.logits[token], token};
    if (kernels_.total_weight(row, likelier) < nucleus) break;
    token = kernels_.gumbel_max(row, likelier, key, first);
  }
  return token;
}

Score Distribution::score(int64_t token, int64_t likeliest) const {
  const auto shift = static_cast<float>(std::log(kernels_.total_weight(row_, {})));
  Score score{row_.logits[token] - row_.top - shift};
  if (likeliest == 0) return score;

  const RankCut cut = keep_likeliest(likeliest);
  auto& best = score.likeliest;
  for (int64_t first = 0; first < row_.size; first += kLogitBlock) {
    if (row_.maxima[first / kLogitBlock] < cut.logit) continue;
    for (int64_t each = first; each < std::min(first + kLogitBlock, row_.size); ++each) {
      const float logit = row_.logits[each];
      if (logit > cut.logit || (logit == cut.logit && each < cut.token)) {
        best.emplace_back(each, logit);
      }
    }
  }
  for (int64_t each = 0; each < row_.size && std::ssize(best) < likeliest; ++each) {
    if (row_.logits[each] == -INFINITY) best.emplace_back(each, -INFINITY);
  }
  std::ranges::stable_sort(best, std::greater(), [](const auto& each) { return each.second; });
  for (auto& each : best) each.second = each.second - row_.top - shift;
  return score;
}

}  // namespace foveal::engine
