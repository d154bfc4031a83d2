#pragma once

#include "engine/request.hpp"

namespace foveal::engine {

using Requests = std::span<Request* const>;

/// Proposes draft trees for requests that are decoding.
class Drafter {
 public:
  virtual ~Drafter() = default;

  /// Makes each one's draft, which is empty or its own, a token deeper if it can.
  virtual void extend(Requests requests) = 0;
  /// It is about to be destroyed.
  virtual void forget(const Request& request) noexcept = 0;

  /// What extend() would take, and what it would take more to begin on a request.
  virtual double seconds(int64_t /*requests*/) const { return 0; }
  virtual double seconds_to_catch_up(const Request& /*request*/) const { return 0; }
  /// Whether requests must keep the hidden state after their last cached token.
  virtual bool reads_hidden() const { return false; }

  Acceptance acceptance;

 protected:
  /// A first choice goes on the trunk, and any others are leaves beside it.
  void propose(Request& request, std::span<const Sampler::Choice> choices) {
    Draft& draft = request.draft;
    draft.acceptance = &acceptance;
    const double before = draft.probability();
    const int64_t depth = draft.depth();
    for (const auto& [token, confidence] : choices) {
      const Acceptance::Claim claim{confidence, request.sampler.is_random(), draft.depth() > depth};
      const double probability =
          std::min(before * acceptance.probability(claim), draft.probability());
      (claim.alternative ? draft.leaves : draft.trunk)
          .push_back({token, depth, claim, probability});
    }
  }
};

}  // namespace foveal::engine
