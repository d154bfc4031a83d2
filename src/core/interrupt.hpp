#pragma once

#include <chrono>

#include "foveal/export.h"

namespace foveal {

/// While one exists, long calls made by its thread ask `requested` every 50 to 500 ms, and throw
/// ErrorCode::kInterrupted once it says yes. This is how Ctrl-C works with no signal handler.
class InterruptScope {
 public:
  FOVEAL_INTERNAL explicit InterruptScope(bool (*requested)() noexcept);
  FOVEAL_INTERNAL ~InterruptScope();
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;

  /// Has the calling thread been asked to stop?
  static bool poll() noexcept;
  FOVEAL_INTERNAL static void throw_if_requested();

 private:
  bool (*requested_)() noexcept;
  InterruptScope* outer_;
  std::chrono::steady_clock::time_point next_poll_;
  bool interrupted_ = false;
};

}  // namespace foveal
