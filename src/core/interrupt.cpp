#include "core/interrupt.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace foveal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::duration kPollInterval = std::chrono::milliseconds(50);

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(bool (*requested)() noexcept)
    : requested_(requested), outer_(innermost), next_poll_(Clock::now() + kPollInterval) {
  innermost = this;
}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool InterruptScope::poll() noexcept {
  InterruptScope* scope = innermost;
  if (scope == nullptr) return false;
  if (const auto start = Clock::now(); !scope->interrupted_ && start >= scope->next_poll_) {
    scope->interrupted_ = scope->requested_();
    // Asking may wait for a lock, such as Python's, while other threads wait for this one.
    const auto end = Clock::now();
    scope->next_poll_ = end + std::clamp(100 * (end - start), kPollInterval, 10 * kPollInterval);
  }
  return scope->interrupted_;
}

void InterruptScope::throw_if_requested() {
  if (poll()) fail(ErrorCode::kInterrupted, "interrupted");
}

}  // namespace foveal
