#include "backends/cpu/ops/logit_kernels.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "backends/cpu/simd/dot.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

constexpr int kWays = 4;  // vectors in flight, to hide the latency of reductions

using Ways = std::array<Float, kWays>;

FOVEAL_INLINE Ways filled(float value) {
  return generate<kWays>([&](int) { return splat(value); });
}
FOVEAL_INLINE float maximum(const Ways& ways) {
  return max_lanes(max(max(ways[0], ways[1]), max(ways[2], ways[3])));
}

/// Calls visit(first token, logits) for each block that is wanted(block index). A last
/// block that is short is padded with minus infinity.
template <class Wanted, class Visitor>
FOVEAL_INLINE void for_each_block(const float* logits, int64_t size, const Wanted& wanted,
                                  const Visitor& visit) {
  float padded[kLogitBlock];
  for (int64_t first = 0; first < size; first += kLogitBlock) {
    if (!wanted(first / kLogitBlock)) continue;
    const float* block = logits + first;
    if (size - first < kLogitBlock) {
      std::fill(std::copy(block, logits + size, padded), std::end(padded), -kInfinity);
      block = padded;
    }
    visit(static_cast<int32_t>(first), block);
  }
}

/// Calls visit(way, offset in the block).
template <class Visitor>
FOVEAL_INLINE void across_block(const Visitor& visit) {
  _Pragma("GCC unroll 1") for (int offset = 0; offset < kLogitBlock; offset += kWays * kLanes) {
    unroll<kWays>([&](auto way) FOVEAL_INLINED { visit(way, offset + way() * kLanes); });
  }
}

FOVEAL_INLINE Int tokens_from(int32_t first) { return to_nearest_int(lane_numbers()) + first; }

/// The logits from token `first` on, with minus infinity for those that the cut drops.
FOVEAL_INLINE Float kept(Float logits, int32_t first, RankCut cut) {
  const Int early = tokens_from(first) < cut.token;
  return ((logits > cut.logit) | ((logits == cut.logit) & early)) != 0 ? logits : splat(-kInfinity);
}

void forbid(const uint8_t* allowed, int64_t size, float* logits) {
  const Words own_bit = (Words{} + 1) << bit_cast<Words>(tokens_from(0));
  for_each_vector(size, [&](int64_t first, auto... count) FOVEAL_INLINED {
    const uint32_t bits = load_whole<uint16_t>(allowed + first / 8) >> first % 8;
    const Float values = load(logits + first, count...);
    store(logits + first, (own_bit & bits) != 0 ? values : splat(-kInfinity), count...);
  });
}

float find_maxima(const float* logits, int64_t size, float* maxima) {
  float top = -kInfinity;
  Int unordered{};
  const auto visit = [&](int32_t first, const float* block) FOVEAL_INLINED {
    auto most = filled(-kInfinity);
    across_block([&](auto way, int offset) FOVEAL_INLINED {
      const Float values = load(block + offset);
      most[way()] = max(most[way()], values);
      unordered |= values != values;  // NOLINT(misc-redundant-expression): true of NaN
    });
    maxima[first / kLogitBlock] = maximum(most);
    top = std::max(top, maxima[first / kLogitBlock]);
  };
  for_each_block(logits, size, [](int64_t) { return true; }, visit);
  return sum_lanes(to_float(unordered)) == 0 ? top : std::numeric_limits<float>::quiet_NaN();
}

LogitPartition partition(const LogitRow& row, float pivot) {
  Int above{};
  auto least = filled(kInfinity);
  auto greatest = filled(-kInfinity);
  float greatest_skipped = -kInfinity;
  const auto wanted = [&](int64_t block) {
    if (row.maxima[block] > pivot) return true;
    greatest_skipped = std::max(greatest_skipped, row.maxima[block]);
    return false;
  };
  for_each_block(row.logits, row.size, wanted, [&](int32_t, const float* block) FOVEAL_INLINED {
    across_block([&](auto way, int offset) FOVEAL_INLINED {
      const Float values = load(block + offset);
      const Int is_above = values > pivot;
      above -= is_above;
      least[way()] = min(least[way()], is_above != 0 ? values : splat(kInfinity));
      greatest[way()] = max(greatest[way()], is_above != 0 ? splat(-kInfinity) : values);
    });
  });
  int64_t count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += above[lane];
  for (Float& way : least) way = -way;
  return {count, -maximum(least), std::max(maximum(greatest), greatest_skipped)};
}

double total_weight(const LogitRow& row, RankCut cut) {
  const float top = row.top;
  const float rate = row.rate;
  double total = 0;
  const auto wanted = [&](int64_t block) { return row.maxima[block] >= cut.logit; };
  for_each_block(row.logits, row.size, wanted, [&](int32_t first, const float* block) {
    Float sum{};
    across_block([&](auto, int offset) FOVEAL_INLINED {
      sum += exp2((kept(load(block + offset), first + offset, cut) - top) * rate);
    });
    total += sum_lanes(sum);
  });
  return total;
}

/// 31 bits for each token, with the constants of Chris Wellons's hash prospector.
template <class Bits>
FOVEAL_INLINE Bits noise_bits(Bits token, uint64_t key) {
  Bits bits = token + static_cast<uint32_t>(key);
  bits = (bits ^ bits >> 16) * 0x21f0aaadU + static_cast<uint32_t>(key >> 32);
  bits = (bits ^ bits >> 15) * 0x735a2d97U;
  return (bits ^ bits >> 15) >> 1;
}

/// For a uniform u, the noise is -log2(-ln(1 - u)), which is below -log2(u). Vectors compute that
/// bound from the bits of u as a float, so only the few tokens that may lead take logarithms.
int32_t gumbel_max(const LogitRow& row, RankCut cut, uint64_t key, int32_t best) {
  constexpr float kMostNoise = 32;
  constexpr float kSlack = 0.01F;  // for rounding
  const float top = row.top;
  const float rate = row.rate;
  const auto score_of = [&](int32_t token) {
    const double uniform = (noise_bits<uint32_t>(token, key) + 0.5) * 0x1p-31;
    return (row.logits[token] - top) * rate - std::log2(-std::log1p(-uniform));
  };
  double best_score = score_of(best);
  const auto wanted = [&](int64_t block) {
    return row.maxima[block] >= cut.logit &&
           (row.maxima[block] - top) * rate + kMostNoise >= best_score;
  };
  for_each_block(row.logits, row.size, wanted, [&](int32_t first, const float* block) {
    const auto least = static_cast<float>(best_score) - (127 + 31 + kSlack);
    float bounds[kLogitBlock];
    Float most = splat(-kInfinity);
    across_block([&](auto, int offset) FOVEAL_INLINED {
      const Float uniform = to_float(noise_bits(bit_cast<Words>(tokens_from(first + offset)), key));
      const Float bound =
          fma(to_float(uniform), splat(-0x1p-23F), (load(block + offset) - top) * rate);
      store(bounds + offset, bound);
      most = max(most, bound);
    });
    if (!any_greater(most, splat(least))) return;
    for (int32_t offset = 0; offset < kLogitBlock; offset += kLanes) {
      const Float logits = kept(load(block + offset), first + offset, cut);
      const Float bound = logits > -kInfinity ? load(bounds + offset) : logits;
      if (!any_greater(bound, splat(least))) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (bound[lane] <= least) continue;
        const double score = score_of(first + offset + lane);
        if (score > best_score)
          std::tie(best, best_score) = std::pair(first + offset + lane, score);
      }
    }
  });
  return best;
}

constexpr LogitKernels kKernels{forbid, find_maxima, partition, total_weight, gumbel_max};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(LogitKernels)
