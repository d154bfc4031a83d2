#pragma once

#include "model/footprint.hpp"
#include "model/step.hpp"

namespace foveal {

/// Sizes the chunks of prompts by time, from how long recent steps took.
class Pace {
 public:
  explicit Pace(const Footprint& footprint) : footprint_(footprint) {}

  /// Tokens of prompts, at this depth, for a step that also has so many replies.
  int64_t chunk(int64_t position, int64_t replies) const {
    const double seconds =
        replies > 0 ? std::max(kSecondsBesideReplies, 1.5 * reply_seconds_) : kSecondsAlone;
    const int64_t least =
        replies > 0 ? std::max({kLeastStep - replies, replies / 4, kLeastChunk}) : kLeastAlone;
    return static_cast<int64_t>(std::clamp(seconds * rate_ / operations(position),
                                           static_cast<double>(least), double{Step::kMaxTokens}));
  }

  /// The prompts are charged the whole step, so that it is the whole that comes to take the time.
  void observe(const Step& step, double seconds) {
    double prompts = 0;
    int64_t tokens = 0;
    for (const Step::Part& part : step.parts) {
      if (part.positions.size() == 1) continue;
      tokens += part.positions.size();
      prompts += static_cast<double>(part.positions.size()) * operations(part.positions.end);
    }
    const int64_t replies = step.size() - tokens;
    if (step.size() == std::ssize(step.outputs) && step.size() < kLeastStep + replies) {
      reply_seconds_ = seconds;
    } else if (tokens >= kLeastChunk && step.size() >= kLeastStep) {
      rate_ = prompts / std::max(seconds, 1e-9);
    }
  }

 private:
  static constexpr double kSecondsBesideReplies = 0.15;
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
  double reply_seconds_ = 0;
};

}  // namespace foveal
