// The online softmax, and the one state that tiles, chunks and shared prefixes are merged through.
#pragma once

#include <cmath>

#include "backends/cpu/attention/kernels.hpp"
#include "backends/cpu/attention/tile.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {

/// A row's state is [weighted sum of values | sum of weights, lane by lane | reference score],
/// where a weight is exp(unit * (score - reference)). The two sums always scale together.
class Softmax {
 public:
  Softmax(const Heads& heads, float unit)
      : stride_(state_floats(heads)),
        sum_(round_up(heads.value_size, 2 * kLanes)),
        reference_(sum_ + kLanes),
        unit_(unit),
        rate_(unit * kLog2E) {}

  int64_t stride() const { return stride_; }

  void clear(float* states, int64_t count) const {
    for (float* state = states; state < states + count * stride_; state += stride_) {
      for (int64_t index = 0; index < reference_; index += kLanes) store(state + index, Float{});
      // Finite, so that minus infinity less the reference is no NaN.
      state[reference_] = std::numeric_limits<float>::lowest();
    }
  }

  /// Exponentiates against the reference that the row already has, which is nearly always good
  /// enough, and only rescales to the tile's largest score when the weights pass the rescale
  /// threshold.
  FOVEAL_INLINE void update(const float* scores, Range span, float* state, Element* weights) const {
    if (empty(state)) state[reference_] = largest(scores, span, state[reference_]);
    Float sum = exponentiate(scores, span, state[reference_], weights);
    if (needs_rescale(sum)) [[unlikely]] {
      raise(state, largest(scores, span, state[reference_]));
      sum = exponentiate(scores, span, state[reference_], weights);
    }
    add(state, sum);
  }

  // The steps of update(), for scores that never leave the registers.

  FOVEAL_INLINE bool empty(const float* state) const {
    return !any_greater(load(state + sum_), Float{});
  }
  FOVEAL_INLINE float reference(const float* state) const { return state[reference_]; }
  FOVEAL_INLINE static bool needs_rescale(Float sum) {
    return any_greater(sum, splat(kRescaleThreshold));
  }
  FOVEAL_INLINE void add(float* state, Float sum) const {
    store(state + sum_, load(state + sum_) + sum);
  }

  /// Stores the weights, and adds them to `sum` as they were rounded, which cancels most of their
  /// rounding.
  template <size_t kCount>
  FOVEAL_INLINE Float exponentiate(const std::array<Float, kCount>& scores, float reference,
                                   Float sum, Element* weights) const {
    const Operand ones = to_operand(generate<kPack>([](int) { return splat(1); }));
    FOVEAL_UNROLL
    for (size_t first = 0; first < kCount; first += kPack) {
      const Operand weight = to_operand(generate<kPack>(
          [&](int part) { return exp2<kCoarse>((scores[first + part] - reference) * rate_); }));
      store(weights + first * kLanes, weight);
      sum = dot(sum, weight, ones);
    }
    return sum;
  }

  /// Makes `state` cover the keys of `other` too. Merging an empty state changes no bit.
  void merge(float* state, const float* other) const {
    const float reference = std::max(state[reference_], other[reference_]);
    const Float own_share = decay(state[reference_] - reference);
    const Float other_share = decay(other[reference_] - reference);
    for (int64_t index = 0; index < reference_; index += kLanes) {
      store(state + index, fma(load(state + index), own_share, load(other + index) * other_share));
    }
    state[reference_] = reference;
  }

  /// Adds the sink, and writes the row's output and log-sum-exp.
  void finish(float* state, const Problem& problem, int64_t batch, int64_t head,
              int64_t token) const {
    const double sink = problem.sinks ? read_one(problem.sinks.at(0, head, 0)) : -kInfinity;
    double sum = sum_lanes(load(state + sum_));
    double reference = static_cast<double>(state[reference_]) * unit_;
    double share = 1;
    if (sum == 0) {
      clear(state, 1);
      sum = 1;
      reference = sink;
    } else if (problem.sinks) {
      const double top = std::max(reference, sink);
      share = std::exp(reference - top);
      sum = sum * share + std::exp(sink - top);
      reference = top;
    }
    write_row(state, static_cast<float>(problem.v_scale * share / sum), problem.out.size,
              problem.out.at(batch, head, token));
    if (problem.lse) {
      const auto lse = static_cast<float>(reference + std::log(sum));
      std::memcpy(problem.lse.address(batch, head, token), &lse, sizeof(lse));
    }
  }

 private:
  static constexpr float kRescaleThreshold = 1024;  // of a lane's sum over one tile
  static constexpr bool kCoarse = std::is_same_v<Element, Bfloat16>;

  FOVEAL_INLINE static float largest(const float* scores, Range span, float least) {
    Float even = splat(least);
    Float odd = even;
    for (int64_t place = span.begin; place < span.end; place += kKeyStep) {
      even = max(even, load(scores + place));
      odd = max(odd, load(scores + place + kLanes));
    }
    return max_lanes(max(even, odd));
  }

  FOVEAL_INLINE Float exponentiate(const float* scores, Range span, float reference,
                                   Element* weights) const {
    Float sum{};
    for (int64_t place = span.begin; place < span.end; place += kOperandElements) {
      const auto some =
          generate<kPack>([&](int part) { return load(scores + place + part * kLanes); });
      sum = exponentiate(some, reference, sum, weights + place);
    }
    return sum;
  }

  Float decay(float difference) const { return exp2(splat(difference * rate_)); }

  void raise(float* state, float reference) const {
    const Float share = decay(state[reference_] - reference);
    for (int64_t index = 0; index < reference_; index += kLanes) {
      store(state + index, load(state + index) * share);
    }
    state[reference_] = reference;
  }

  int64_t stride_;
  int64_t sum_;  // offsets within a state
  int64_t reference_;
  float unit_;
  float rate_;
};

}  // namespace foveal::cpu::FOVEAL_NAMESPACE
