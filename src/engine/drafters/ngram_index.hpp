#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace foveal::engine {

/// Finds where a sequence has had its last tokens before.
class NgramIndex {
 public:
  static constexpr int64_t kKey = 3;  // tokens

  struct Repeat {
    int64_t distance = 0;  // back to the part that is being repeated
    int64_t matched = 0;   // tokens so far
  };

  /// `tokens` may only grow from call to call.
  Repeat find(std::span<const int64_t> tokens) {
    const int64_t length = std::ssize(tokens);
    if (length <= kKey) return {};
    latest_.resize(kTableSize);
    for (indexed_ = std::max(indexed_, kKey); indexed_ < length; ++indexed_) {
      latest_[hash(tokens, indexed_)] = indexed_;
    }
    if (const int64_t other = length - latest_[hash(tokens, length)];
        matching(tokens, other) > matching(tokens, distance_)) {
      distance_ = other;
    }
    return {distance_, matching(tokens, distance_)};
  }

 private:
  static constexpr int64_t kMostMatch = 32;
  static constexpr uint64_t kTableSize = 1 << 15;

  static uint64_t hash(std::span<const int64_t> tokens, int64_t end) {
    uint64_t mixed = 0;
    for (const int64_t token : tokens.subspan(end - kKey, kKey)) {
      mixed = (mixed + token) * 0x9e3779b97f4a7c15;
    }
    return mixed >> 49;
  }

  /// How many of the last tokens equal those `distance` before them.
  static int64_t matching(std::span<const int64_t> tokens, int64_t distance) {
    const int64_t most = distance == 0 ? 0 : std::min(kMostMatch, std::ssize(tokens) - distance);
    const auto last = tokens.rbegin();
    return std::mismatch(last, last + most, last + distance).first - last;
  }

  std::vector<int64_t> latest_;  // where the last tokens with each hash ended
  int64_t indexed_ = 0;
  int64_t distance_ = 0;
};

}  // namespace foveal::engine
