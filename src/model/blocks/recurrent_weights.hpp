// What the recurrent blocks load alike.
#pragma once

#include "model/builder.hpp"
#include "runtime/placer.hpp"

namespace foveal::engine {

/// The weights of a short causal convolution, in which each channel is alone.
struct Taps {
  Taps() = default;
  Taps(Loader& loader, const std::string& module, int64_t channels, int64_t count, bool biased)
      : count(count),
        weights(loader.floats(module + ".weight", {channels, 1, count})),
        biases(biased ? loader.floats(module + ".bias", {channels})
                      : std::vector<float>(channels)) {}

  /// Those of some channels, as Convolution takes them.
  Array place(Placer& placer, std::initializer_list<Range> channels) const {
    std::vector<float> own;
    for (int64_t tap = 0; tap <= count; ++tap) {
      for (const auto [begin, end] : channels) {
        for (int64_t each = begin; each < end; ++each) {
          own.push_back(tap < count ? weights[each * count + tap] : biases[each]);
        }
      }
    }
    return placer.place(own, {count + 1, std::ssize(own) / (count + 1)});
  }

  int64_t count = 0;
  std::vector<float> weights;  // [channels, count]
  std::vector<float> biases;
};

/// [heads, 2], as DeltaProblem's gates. GGUF has `rate`, which is -exp(A_log).
inline std::vector<float> load_decay_gates(Loader& loader, const std::string& prefix,
                                           int64_t heads) {
  const bool is_rate = loader.has(prefix + "rate");
  const auto rates = loader.floats(prefix + (is_rate ? "rate" : "A_log"), {heads});
  const auto biases = loader.floats(prefix + "dt_bias", {heads});
  std::vector<float> gates;
  for (int64_t head = 0; head < heads; ++head) {
    gates.insert(gates.end(), {is_rate ? rates[head] : -std::exp(rates[head]), biases[head]});
  }
  return gates;
}

}  // namespace foveal::engine
