#pragma once

#include "model/footprint.hpp"
#include "model/step.hpp"

namespace foveal {

/// Sizes the chunks of prompts by time, from how long recent steps took.
class Pace {
 public:
  explicit Pace(const Footprint& footprint) : footprint_(footprint) {}

  /// Tokens of prompts, at this depth, for the next step.
  int64_t chunk(int64_t position, bool replies_wait) const {
    const double seconds =
        replies_wait ? std::max(kSecondsBesideReplies, 1.5 * reply_seconds_) : kSecondsAlone;
    const double tokens = seconds * rate_ / operations(position);
    return static_cast<int64_t>(std::clamp<double>(
        tokens, replies_wait ? kLeastBesideReplies : kLeastAlone, Step::kMaxTokens));
  }

  void observe(const Step& step, double seconds) {
    double total = 0;
    for (const Step::Part& part : step.parts) {
      total += static_cast<double>(part.positions.size()) * operations(part.positions.end);
    }
    const bool replies_only = step.size() == std::ssize(step.outputs) &&
                              step.size() < kLeastBesideReplies + std::ssize(step.parts);
    if (replies_only) {
      reply_seconds_ = seconds;
    } else if (step.size() >= kLeastBesideReplies) {
      rate_ = total / std::max(seconds, 1e-9);
    }
  }

 private:
  static constexpr double kSecondsBesideReplies = 0.1;
  static constexpr double kSecondsAlone = 2;  // which a cancellation or a newcomer may wait
  static constexpr int64_t kLeastBesideReplies = 16;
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
