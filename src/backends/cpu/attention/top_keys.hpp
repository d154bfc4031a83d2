#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <span>

namespace foveal::cpu {

/// The best of a stream of keys. It gathers twice as many as it wants and then drops the worse
/// half. The rest of the stream must beat the worst that it kept.
class TopKeys {
 public:
  /// A score and a position, which compare as one integer: the better key is the greater.
  using Ranked = uint64_t;

  static constexpr int64_t room_for(int64_t wanted) { return 2 * wanted; }
  static constexpr int32_t position_of(Ranked key) { return static_cast<int32_t>(~key); }

  TopKeys(int64_t wanted, Ranked* room) : wanted_(wanted), keys_(room) {}

  /// Keys come in the order of their positions, so one that only equals this has lost the tie.
  float threshold() const { return threshold_; }

  void offer(float score, int64_t position) {
    if (!(score > threshold_)) return;
    keys_[count_++] = Ranked{in_order(score)} << 32 | ~static_cast<uint32_t>(position);
    if (count_ == room_for(wanted_)) best();
  }

  /// In no order.
  std::span<Ranked> best() {
    if (count_ > wanted_) {
      std::nth_element(keys_, keys_ + wanted_ - 1, keys_ + count_, std::greater());
      count_ = wanted_;
      threshold_ = score_of(keys_[wanted_ - 1]);
    }
    return {keys_, static_cast<size_t>(count_)};
  }

 private:
  static constexpr uint32_t kSign = 0x80000000;

  static uint32_t in_order(float score) {
    const auto bits = std::bit_cast<uint32_t>(score);
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  }
  static float score_of(Ranked key) {
    const auto bits = static_cast<uint32_t>(key >> 32);
    return std::bit_cast<float>((bits & kSign) != 0 ? bits ^ kSign : ~bits);
  }

  int64_t wanted_;
  Ranked* keys_;
  int64_t count_ = 0;
  float threshold_ = -std::numeric_limits<float>::infinity();
};

}  // namespace foveal::cpu
