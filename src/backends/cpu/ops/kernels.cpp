#include "backends/cpu/ops/kernels.hpp"

#include <algorithm>

#include "backends/cpu/gemm/kernels.hpp"
#include "backends/cpu/kv_cache/head_parts.hpp"
#include "backends/cpu/ops/normalize.hpp"
#include "backends/cpu/simd/math.hpp"

namespace foveal::cpu::FOVEAL_NAMESPACE {
namespace {

void convert(Row from, int64_t size, Row to) {
  constexpr int64_t kPiece = 512;
  alignas(Float) float values[kPiece];
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    const int64_t count = std::min(kPiece, size - begin);
    read_row(from.from(begin), count, values);
    write_row(values, 1, count, to.from(begin));
  }
}

/// (1 + tanh(u)) / 2 is sigmoid(2 u)
FOVEAL_INLINE Float gelu(Float x) {
  return swish(x, x * polynomial(x * x, 0.0713548163F, 1.59576912F));
}

/// Within 1e-7, by a fit to the logit of the normal distribution.
FOVEAL_INLINE Float exact_gelu(Float x) {
  return swish(x, x * polynomial(x * x, 3.61124139e-9F, -2.66893203e-7F, 7.93822518e-6F,
                                 -1.10480363e-4F, -6.62598328e-5F, 0.0726685668F, 1.59576843F));
}

FOVEAL_INLINE Float activated(NormGateAdd::Activation activation, Float logit) {
  if (activation == NormGateAdd::kLinear) return logit;
  if (activation == NormGateAdd::kGelu) return gelu(logit);
  if (activation == NormGateAdd::kRootSigmoid) {
    Float root = max(abs(logit), splat(1e-6F));
    for (int lane = 0; lane < kLanes; ++lane) root[lane] = sqrtf(root[lane]);
    logit = logit < 0 ? -root : logit > 0 ? root : logit;
  }
  return swish(activation == NormGateAdd::kSilu ? logit : splat(1), logit);
}

void norm_gate_add(const NormGateAdd& how, const float* x, const float* gate, int64_t size,
                   float* out) {
  const Normalizer normalized(x, how.norm, how.factor);
  const bool one_gate = gate != nullptr && how.gate.shape[how.gate.rank - 1] == 1;
  for_each_vector(size, [&](int64_t index, auto... count) {
    Float value = normalized(index, count...);
    if (gate) {
      value *= activated(how.activation, one_gate ? splat(*gate) : load(gate + index, count...));
    }
    if (how.bounds) value = clamp(value, how.bounds.least, how.bounds.most);
    store(out + index, how.kept == 0 ? value : load(out + index, count...) * how.kept + value,
          count...);
  });
}

void move_head(const HeadPart& part, int64_t token, int64_t head, Row to) {
  const int64_t size = part.x.shape[2];
  const auto row_at = [](float* first) { return Row{reinterpret_cast<std::byte*>(first), {}, 4}; };
  if (part.norm == nullptr && part.rotations == nullptr) {
    return convert(row_at(floats_of(part.x, token, head)), size, to);
  }
  HeadBuffer split;
  read_head(part, token, head, token, split);
  if (!part.interleaved) return write_row(split.data(), 1, size, to);
  const int64_t pairs = part.rotations->shape[1] / 2;
  HeadBuffer joined;
  for (int64_t pair = 0; pair < pairs; pair += kLanes) {
    const auto both = zip(load(&split[pair]), load(&split[pairs + pair]));
    store(&joined[2 * pair], both[0]);
    store(&joined[2 * pair + kLanes], both[1]);
  }
  std::copy(&split[2 * pairs], &split[size], &joined[2 * pairs]);
  write_row(joined.data(), 1, size, to);
}

void pool_rows(const Pooling& given, int64_t entry) {
  const int64_t taps = given.links.shape[1] - 2;
  const int32_t* links = static_cast<const int32_t*>(given.links.data) + entry * (taps + 2);
  for_each_vector(given.rows.shape[1], [&](int64_t index, auto... count) {
    const auto read = [&](int64_t row) {
      return load(floats_of(given.rows, row) + index, count...);
    };
    const auto gate = [&](int64_t row) {
      return given.gate_rows == 0 ? Float{} : read(row + given.gate_rows);
    };
    Float top = splat(-kInfinity);
    for (const int32_t link : std::span(links, taps))
      top = link == 0 ? top : max(top, gate(link / 4));
    Float sum{};
    Float total{};
    for (const int32_t link : std::span(links, taps)) {
      if (link == 0) continue;
      const Float weight = exp2((gate(link / 4) - top) * kLog2E);
      sum = fma(weight, read(link / 4), sum);
      total += weight;
    }
    store(floats_of(given.out, entry) + index, sum / total, count...);
  });
}

void mix_streams(const StreamMix& mix, int64_t token) {
  const int64_t streams = mix.streams.shape[1];
  const int64_t terms = streams + (mix.added.rank > 0 ? 1 : 0);
  std::array<const float*, StreamBalance::kMostStreams + 1> inputs{};
  for (int64_t term = 0; term < terms; ++term) {
    inputs[term] =
        term < streams ? floats_of(mix.streams, token, term) : floats_of(mix.added, token);
  }
  for_each_vector(mix.out.shape[2], [&](int64_t index, auto... count) {
    std::array<Float, StreamBalance::kMostStreams + 1> values;
    for (int64_t term = 0; term < terms; ++term)
      values[term] = load(inputs[term] + index, count...);
    for (int64_t row = 0; row < mix.out.shape[1]; ++row) {
      const float* weights = floats_of(mix.weights, token, row);
      Float sum{};
      for (int64_t term = 0; term < terms; ++term)
        sum = fma(values[term], splat(weights[term]), sum);
      store(floats_of(mix.out, token, row) + index, sum, count...);
    }
  });
}

void convolve(const Convolution& given, int64_t token) {
  const int64_t channels = given.x.shape[1];
  const int64_t taps = given.weights.shape[0] - 1;
  const int32_t* links = static_cast<const int32_t*>(given.links.data) + token * (taps + 2);
  std::array<const float*, Convolution::kMostTaps> inputs{};
  for (int64_t tap = 0; tap < taps; ++tap) {
    const Tensor* sources[] = {nullptr, &given.x, &given.recent, &given.tails};
    if (const Tensor* source = sources[links[tap] % 4])
      inputs[tap] = floats_of(*source, links[tap] / 4);
  }
  const float* weights = floats_of(given.weights, 0);
  const int64_t stride = given.weights.strides[0];
  float* out = floats_of(given.out, token);
  for_each_vector(channels, [&](int64_t index, auto... count) {
    Float sum = load(weights + taps * stride + index, count...);
    for (int64_t tap = 0; tap < taps; ++tap) {
      if (inputs[tap] == nullptr) continue;
      sum = fma(load(inputs[tap] + index, count...), load(weights + tap * stride + index, count...),
                sum);
    }
    store(out + index, given.silu ? swish(sum, sum) : sum, count...);
  });
  if (links[taps] >= 0)
    std::copy_n(inputs[taps - 1], channels, floats_of(given.recent, links[taps]));
  for (int64_t tap = 1; tap < taps && links[taps + 1] >= 0; ++tap) {
    std::copy_n(inputs[tap], channels, floats_of(given.tails, links[taps + 1] + tap - 1));
  }
}

template <class Join>
void store_joined(PanelSums first, PanelSums second, int64_t rows, int64_t columns, Outputs out,
                  const Join& join) {
  constexpr int64_t kRowsAhead = 8;  // too far apart for the hardware to guess
  for (int64_t row = 0; row < rows; ++row, out.data += out.stride) {
    for_each_vector(columns, [&](int64_t column, auto... count) FOVEAL_INLINED {
      const auto biased = [&](PanelSums part) {
        if (part.sums == nullptr) return splat(1);
        const Float sum = load(part.sums + row * kPanelColumns + column) * part.factor;
        return part.bias == nullptr ? sum : sum + load(part.bias + column);
      };
      const Float value = join(biased(first), biased(second));
      float* place = out.data + column;
      if (row + kRowsAhead < rows) __builtin_prefetch(place + kRowsAhead * out.stride, 1);
      store(place, out.add ? load(place, count...) + value : value, count...);
    });
  }
}

void finish_panel(PanelSums first, PanelSums second, Gate gate, int64_t rows, int64_t columns,
                  Outputs out) {
  const auto with = [&](const auto& join) {
    store_joined(first, second, rows, columns, out, join);
  };
  switch (gate.kind) {
    case Gate::kNone: return with([](Float x, Float) { return x; });
    case Gate::kSilu: return with([](Float x, Float y) { return swish(x, x) * y; });
    case Gate::kGelu: return with([](Float x, Float y) { return gelu(x) * y; });
    case Gate::kExactGelu: return with([](Float x, Float y) { return exact_gelu(x) * y; });
    case Gate::kClampedSilu:
      return with([gate](Float x, Float y) {
        x = min(splat(gate.limit), x);
        return swish(x, x * gate.slope) * (clamp(y, -gate.limit, gate.limit) + gate.shift);
      });
  }
}

void add_scaled(const float* x, float factor, int64_t size, float* out) {
  for_each_vector(size, [&](int64_t index, auto... count) {
    store(out + index, fma(load(x + index, count...), splat(factor), load(out + index, count...)),
          count...);
  });
}

constexpr TokenKernels kKernels{convert,     normalize, norm_gate_add, move_head, pool_rows,
                                mix_streams, convolve,  finish_panel,  add_scaled};

}  // namespace
}  // namespace foveal::cpu::FOVEAL_NAMESPACE

FOVEAL_EXPORT_KERNELS(TokenKernels)
