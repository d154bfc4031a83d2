#include "core/interrupt.hpp"

#include "core/error.hpp"

namespace foveal {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(bool (*requested)() noexcept)
    : requested_(requested),
      outer_(innermost),
      next_poll_(std::chrono::steady_clock::now() + kPollInterval) {
  innermost = this;
}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool InterruptScope::poll() noexcept {
  InterruptScope* scope = innermost;
  if (scope == nullptr) return false;
  if (!scope->interrupted_ && std::chrono::steady_clock::now() >= scope->next_poll_) {
    scope->interrupted_ = scope->requested_();
    scope->next_poll_ = std::chrono::steady_clock::now() + kPollInterval;
  }
  return scope->interrupted_;
}

void InterruptScope::throw_if_requested() {
  if (poll()) fail(ErrorCode::kInterrupted, "interrupted");
}

}  // namespace foveal
