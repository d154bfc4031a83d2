#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "attention/scenario.hpp"

namespace foveal::test {
namespace {

void rotate(std::span<double> vector, int64_t position, const Rotary& rotary) {
  const size_t pairs = vector.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle =
        static_cast<double>(position) / rotary.scale *
        std::pow(rotary.theta, -static_cast<double>(pair) / static_cast<double>(pairs));
    double& x = vector[rotary.interleaved ? 2 * pair : pair];
    double& y = vector[rotary.interleaved ? 2 * pair + 1 : pair + pairs];
    std::tie(x, y) = std::pair(x * std::cos(angle) - y * std::sin(angle),
                               y * std::cos(angle) + x * std::sin(angle));
  }
}

void rotate_all(Block& block, int64_t first_position, const Heads& heads, const Rotary& rotary) {
  const int64_t size = heads.rope_size > 0 ? heads.rope_size : block.size;
  for (int64_t head = 0; head < block.heads; ++head) {
    for (int64_t token = 0; token < block.tokens; ++token) {
      rotate(block.at(head, token).last(size), first_position + token, rotary);
    }
  }
}

bool sees(const AttentionOptions& options, int64_t position, int64_t key) {
  const Window& window = options.window;
  return (!options.causal || key <= position) && (!window.left || key >= position - *window.left) &&
         (!window.right || key <= position + *window.right);
}

double bound_for(DType dtype) {
  return dtype == DType::kFloat32 ? 1e-5 : dtype == DType::kFloat16 ? 1e-3 : 5e-3;
}

}  // namespace

Inputs Scenario::inputs(const Sequence& sequence) const {
  const int64_t key_size = heads.head_size + heads.rope_size;
  Inputs made{{heads.query_heads, sequence.queries, key_size},
              {heads.kv_heads, sequence.keys, key_size},
              {heads.kv_heads, sequence.keys, heads.value_size}};
  const auto fill = [&](Block& block, DType dtype, int64_t stream, int64_t shared) {
    std::mt19937 own(3 * sequence.seed + stream + 3);
    std::mt19937 common(stream);
    for (int64_t token = 0; token < block.tokens; ++token) {
      for (int64_t head = 0; head < block.heads; ++head) {
        for (double& value : block.at(head, token)) {
          const auto draw = static_cast<double>(token < shared ? common() : own());
          value = rounded(std::ldexp(draw, -30) - 2, dtype);
        }
      }
    }
  };
  const int64_t shared = std::reduce(prefix_lengths.begin(), prefix_lengths.end());
  fill(made.q, q_type, 0, 0);
  fill(made.k, k_type, 1, shared);
  fill(made.v, v_type, 2, shared);
  for (int64_t head = 0; latent && head < heads.kv_heads; ++head) {
    for (int64_t key = 0; key < sequence.keys; ++key) {
      std::ranges::copy(made.k.at(head, key).first(heads.value_size), made.v.at(head, key).begin());
    }
  }
  if (edit) edit(made);
  return made;
}

std::vector<int64_t> Scenario::list(const Sequence& sequence, int64_t kv_head,
                                    int64_t query) const {
  std::mt19937 random(sequence.seed + 1000 * query + (lists_have_heads ? 77 * kv_head : 0));
  const auto run = static_cast<int64_t>(1 + random() % 3 * (random() % 20));
  std::vector<int64_t> starts((sequence.keys * 5 / 4 + run) / run);
  std::iota(starts.begin(), starts.end(), 0);
  std::ranges::shuffle(starts, random);
  std::vector<int64_t> keys;
  for (const int64_t start : starts) {
    for (int64_t key = start * run; key < (start + 1) * run; ++key) {
      keys.push_back(key < sequence.keys ? key : -1);
    }
  }
  keys.resize(listed.value_or(0), -1);
  return keys;
}

Outputs reference(const Scenario& scenario, const Sequence& sequence) {
  const AttentionOptions& options = scenario.options;
  auto [q, k, v] = scenario.inputs(sequence);
  const int64_t offset = sequence.offset.value_or(sequence.keys - sequence.queries);
  if (options.rotary) {
    rotate_all(q, offset + sequence.rotary_query_offset, scenario.heads, *options.rotary);
    rotate_all(k, sequence.rotary_key_offset, scenario.heads, *options.rotary);
  }
  const double scale = options.scale.value_or(1 / std::sqrt(q.size)) * scenario.k_scale;
  Outputs result{{q.heads, q.tokens, v.size}, {q.heads, q.tokens, 1}};
  for (int64_t head = 0; head < q.heads; ++head) {
    const int64_t kv_head = head / (q.heads / k.heads);
    for (int64_t query = 0; query < q.tokens; ++query) {
      const int64_t position = query + offset;
      std::vector<double> scores(k.tokens, -INFINITY);
      std::vector<int64_t> keys(k.tokens);
      std::iota(keys.begin(), keys.end(), 0);
      if (scenario.listed) keys = scenario.list(sequence, kv_head, query);
      for (const int64_t key : keys) {
        if (key < 0 || !sees(options, position, key)) continue;
        const auto row = q.at(head, query);
        double score =
            scale * std::inner_product(row.begin(), row.end(), k.at(kv_head, key).begin(), 0.0);
        if (options.softcap) score = *options.softcap * std::tanh(score / *options.softcap);
        if (!scenario.slopes.empty()) {
          score -= scenario.slopes[head] * static_cast<double>(std::abs(position - key));
        }
        if (scenario.mask) score += scenario.mask(scenario.mask_has_heads ? head : 0, query, key);
        scores[key] = score;
      }
      scores.push_back(scenario.sinks.empty() ? -INFINITY : scenario.sinks[head]);

      const double top = std::ranges::max(scores);
      double& lse = result.lse.at(head, query)[0] = top;
      if (top == -INFINITY) continue;
      double sum = 0;
      for (const double score : scores) sum += std::exp(score - top);
      lse += std::log(sum);
      const auto out = result.out.at(head, query);
      for (int64_t key = 0; key < k.tokens; ++key) {
        const double weight = std::exp(scores[key] - lse) * scenario.v_scale;
        const auto value = v.at(kv_head, key);
        for (int64_t index = 0; index < v.size; ++index) out[index] += weight * value[index];
      }
    }
  }
  return result;
}

testing::AssertionResult meets_contract(const Scenario& scenario) {
  const double bound = bound_for(scenario.out_type);
  const std::vector<Outputs> results = run(scenario);
  for (size_t index = 0; index < results.size(); ++index) {
    const Outputs& got = results[index];
    const Outputs wanted = reference(scenario, scenario.sequences[index]);
    for (int64_t head = 0; head < got.out.heads; ++head) {
      double error = 0;
      double norm = 0;
      for (int64_t query = 0; query < got.out.tokens; ++query) {
        const double lse = wanted.lse.at(head, query)[0];
        const double got_lse = got.lse.at(head, query)[0];
        const double allowed = std::isinf(lse) ? 0 : bound * std::max(1.0, std::abs(lse));
        if (got_lse != lse && !(std::abs(got_lse - lse) <= allowed)) {
          return testing::AssertionFailure()
                 << "sequence " << index << ", head " << head << ", query " << query
                 << ": log-sum-exp " << got_lse << " instead of " << lse;
        }
        for (int64_t feature = 0; feature < got.out.size; ++feature) {
          const double value = wanted.out.at(head, query)[feature];
          error += std::pow(got.out.at(head, query)[feature] - value, 2);
          norm += value * value;
        }
      }
      if (!(error <= bound * bound * norm)) {
        return testing::AssertionFailure() << "sequence " << index << ", head " << head
                                           << ": relative error " << std::sqrt(error / norm);
      }
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace foveal::test
