#pragma once

#include "runtime/batch.hpp"
#include "runtime/footprint.hpp"

namespace foveal::engine {

/// Chunked prefill: sizes the chunks of prompts by time, from how long recent steps took.
class ChunkBudget {
 public:
  explicit ChunkBudget(const Footprint& footprint) : footprint_(footprint) {}

  /// Tokens of prompts, at this depth, for a step in which so many requests decode.
  int64_t tokens(int64_t position, int64_t decoding) const {
    const double seconds =
        decoding > 0 ? std::max(kSecondsBesideDecoding, 1.5 * decode_seconds_) : kSecondsAlone;
    const int64_t least =
        decoding > 0 ? std::max({kLeastStep - decoding, decoding / 4, kLeastChunk}) : kLeastAlone;
    return static_cast<int64_t>(std::clamp(seconds * rate_ / operations(position),
                                           static_cast<double>(least), double{Batch::kMaxTokens}));
  }

  /// That a vision tower may take before such a step.
  static double tower_seconds(int64_t decoding) {
    return decoding > 0 ? kSecondsBesideDecoding / 2 : kSecondsAlone;
  }

  /// The prompts are charged the whole step, so that it is the whole that comes to take the time.
  void observe(const Batch& batch, double seconds) {
    double prompts = 0;
    int64_t tokens = 0;
    for (const Batch::Sequence& sequence : batch.sequences) {
      if (sequence.rows.size() == 1) continue;
      tokens += sequence.rows.size();
      prompts += static_cast<double>(sequence.rows.size()) * operations(sequence.indices().end);
    }
    if (batch.size() == batch.outputs() && tokens < kLeastStep) {
      decode_seconds_ = seconds;
    } else if (tokens >= kLeastChunk && batch.size() >= kLeastStep) {
      rate_ = prompts / std::max(seconds, 1e-9);
    }
  }

 private:
  static constexpr double kSecondsBesideDecoding = 0.15;
  static constexpr double kSecondsAlone = 2;  // which a cancellation or a newcomer may wait
  static constexpr int64_t kLeastStep = 20;   // one with fewer tokens mostly waits for the weights
  static constexpr int64_t kLeastChunk = 4;
  static constexpr int64_t kLeastAlone = 256;  // with fewer, experts and latents lose much speed

  double operations(int64_t position) const {
    return static_cast<double>(1 + footprint_.layer_operations - footprint_.tail_operations +
                               footprint_.attention_operations(position, true));
  }

  const Footprint& footprint_;
  double rate_ = 1e11;  // operations per second
  double decode_seconds_ = 0;
};

}  // namespace foveal::engine
