#include "runtime/readout.hpp"

#include <cmath>
#include <numbers>
#include <numeric>

#include "backends/backends.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

using Pooling = ReadoutSpec::Pooling;
using Activation = ReadoutSpec::Step::Activation;

/// Of the rows `tokens` of [all tokens, width], into zeros.
void pool_tokens(Pooling pooling, const float* hidden, Range tokens, std::span<float> out) {
  if (tokens.empty()) return;
  if (pooling == Pooling::kFirst) tokens.end = tokens.begin + 1;
  if (pooling == Pooling::kLast) tokens.begin = tokens.end - 1;
  if (pooling == Pooling::kMax) std::ranges::fill(out, -INFINITY);
  float total = 0;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const float* row = hidden + token * std::ssize(out);
    const float weight = pooling == Pooling::kWeightedMean ? static_cast<float>(token + 1) : 1;
    total += weight;
    for (size_t index = 0; index < out.size(); ++index) {
      out[index] = pooling == Pooling::kMax ? std::max(row[index], out[index])
                                            : out[index] + weight * row[index];
    }
  }
  if (pooling == Pooling::kMax) return;
  for (float& value : out) value /= pooling == Pooling::kRootMean ? std::sqrt(total) : total;
}

void scale_to_unit_length(std::span<float> row) {
  const double length = std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0));
  for (float& value : row) value = static_cast<float>(value / std::max(length, 1e-12));
}

void activate(Activation activation, std::vector<float>& rows) {
  if (activation == Activation::kDifference) {
    for (size_t row = 0; row < rows.size() / 2; ++row)
      rows[row] = rows[2 * row] - rows[2 * row + 1];
    return rows.resize(rows.size() / 2);
  }
  for (float& x : rows) {
    if (activation == Activation::kTanh) x = std::tanh(x);
    if (activation == Activation::kGelu) x *= std::erfc(-x / std::numbers::sqrt2_v<float>) / 2;
    if (activation == Activation::kRelu) x = std::max(x, 0.0F);
  }
}

}  // namespace

Readout::Readout(const ReadoutSpec& spec)
    : backend_(cpu::make_model_backend()),
      poolings_(spec.poolings),
      pools_prompt_(spec.pools_prompt) {
  const Placement placement{*backend_};
  const MemoryPlan memory;
  CacheGroups none;
  Placer placer(placement, &memory, none, {});
  steps_.reserve(spec.steps.size());
  for (const auto& [linear, activation, norm] : spec.steps) {
    steps_.push_back(
        {linear.parts.empty() ? nullptr : backend_->pack(linear.parts, {}, Residence::kCopied),
         activation, placer.place(norm)});
  }
}

void Readout::pool(std::span<const float> hidden, int64_t width, int64_t prompt_tokens) {
  const Range tokens{pools_prompt_ ? 0 : prompt_tokens, std::ssize(hidden) / width};
  for (const Pooling pooling : poolings_) {
    pooled_.resize(pooled_.size() + width);
    pool_tokens(pooling, hidden.data(), tokens, std::span(pooled_).last(width));
  }
  ++texts_;
}

void Readout::finish(std::vector<float>& out) {
  std::vector<float> rows = std::exchange(pooled_, {});
  const int64_t texts = std::exchange(texts_, 0);
  for (const auto& [weights, activation, norm] : steps_) {
    const int64_t size = std::ssize(rows) / texts;
    if (!weights) {
      for (int64_t text = 0; text < texts; ++text) {
        scale_to_unit_length(std::span(rows).subspan(text * size, size));
      }
      continue;
    }
    std::vector<float> next(texts * weights->outputs);
    backend_->project({rows.data(), DType::kFloat32, {texts, size}}, norm, *weights,
                      {next.data(), DType::kFloat32, {texts, weights->outputs}}, false);
    activate(activation, next);
    rows = std::move(next);
  }
  out.insert(out.end(), rows.begin(), rows.end());
}

}  // namespace foveal::engine
