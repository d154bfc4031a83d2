// Speculative decoding: decides how far to draft, and which draft tokens are worth a row.
//
// A token is worth the time that one takes, with the drafter at its best depth. So a row is run if
// the chance of its token makes up for what the row has been measured to cost, and likewise a
// drafter.
#pragma once

#include "engine/drafters/drafter.hpp"
#include "engine/drafters/step_costs.hpp"

namespace foveal::engine {

class Speculator {
 public:
  /// Either drafter may be absent. With a `fixed_depth`, it drafts so far whatever that costs.
  Speculator(KvCacheManager& kv_cache, const Footprint& footprint, std::unique_ptr<Drafter> ngrams,
             std::unique_ptr<Drafter> neural, int64_t fixed_depth = 0)
      : kv_cache_(kv_cache),
        footprint_(footprint),
        ngrams_(std::move(ngrams)),
        neural_(std::move(neural)),
        fixed_depth_(fixed_depth) {}

  bool reads_hidden() const { return neural_ && neural_->reads_hidden(); }

  /// For all the requests of a step, each with an empty draft and room for one token. Reserves the
  /// pages for what it chooses.
  void plan(Requests requests);
  /// Of a planned request, which was given these tokens.
  static void learn(const Draft& draft, std::span<const int64_t> tokens) noexcept;
  /// Of any step.
  void observe(const Batch& batch, double seconds) noexcept;
  void forget(const Request& request) noexcept;

 private:
  int64_t deepest(const Request& request) const;
  void draft_with_ngrams(Requests requests);
  void draft_with_network(Requests requests);
  double seconds_per_token(double acceptance, double pass_seconds) const;
  bool is_worth_starting(Requests drafting);
  bool is_worth_going_on(Requests drafting, int64_t rows) const;
  void choose_rows(Requests requests);
  double branch_seconds(int64_t length) const;

  KvCacheManager& kv_cache_;
  const Footprint& footprint_;
  std::unique_ptr<Drafter> ngrams_, neural_;
  int64_t fixed_depth_;
  StepCosts costs_;

  // Of the latest plan.
  int64_t requests_ = 0;
  double token_seconds_ = 0;  // what a token is worth

  double idle_seconds_ = 0;  // since the network last drafted
};

}  // namespace foveal::engine
