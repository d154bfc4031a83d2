#include "attention/options.hpp"

#include <cmath>

#include "attention/checks.hpp"

namespace foveal {
namespace {

constexpr int64_t kOpenSide = 4 * kMaxPosition;

int64_t window_side(std::string_view name, std::optional<int64_t> side) {
  require(side.value_or(0) >= 0, name, " is ", side.value_or(0),
          ", but must be 0 or more; leave it out for an open side");
  return std::min(side.value_or(kOpenSide), kOpenSide);
}

RotaryTable make_rotary_table(const Rotary& rotary, int64_t size) {
  check_positive("rotary.theta", rotary.theta);
  check_positive("rotary.scale", rotary.scale);
  require(size % 2 == 0, "rotary needs an even head size, got ", size);
  const int64_t pairs = size / 2;
  RotaryTable table;
  table.interleaved = rotary.interleaved;
  table.cosines.resize(RotaryTable::kPeriod * pairs);
  table.sines.resize(RotaryTable::kPeriod * pairs);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const double exponent = -static_cast<double>(pair) / static_cast<double>(pairs);
    const double frequency = std::pow(rotary.theta, exponent) / rotary.scale;
    table.frequencies.push_back(frequency);
    for (int64_t offset = 0; offset < RotaryTable::kPeriod; ++offset) {
      const double angle = static_cast<double>(offset) * frequency;
      table.cosines[offset * pairs + pair] = static_cast<float>(std::cos(angle));
      table.sines[offset * pairs + pair] = static_cast<float>(std::sin(angle));
    }
  }
  return table;
}

std::vector<int64_t> read_offsets(const Argument& offsets, int64_t requests) {
  return offsets ? offsets.per_request(requests, -kMaxPosition, kMaxPosition)
                 : std::vector<int64_t>(requests);
}

}  // namespace

Plan start_plan(const Heads& heads, const AttentionOptions& options) {
  Plan plan;
  plan.heads = heads;
  check_range("query_heads", heads.query_heads, 1, kMaxHeads);
  check_range("kv_heads", heads.kv_heads, 1, kMaxHeads);
  require(heads.query_heads % heads.kv_heads == 0, "q has ", heads.query_heads,
          " heads, but needs a multiple of the ", heads.kv_heads, " heads of k");
  check_range("the head size of q and k", heads.head_size, 1, kMaxHeadSize);
  check_range("the head size of v", heads.value_size, 1, kMaxHeadSize);
  check_range("the head size of q_rope and k_rope", heads.rope_size, 0, kMaxHeadSize);

  plan.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(plan.key_size())));
  check_finite("scale", plan.scale);
  if (options.softcap) check_positive("softcap", *options.softcap);
  plan.softcap = static_cast<float>(options.softcap.value_or(0));
  plan.left = window_side("the left side of window", options.window.left);
  plan.right = window_side("the right side of window", options.window.right);
  if (options.causal) plan.right = 0;
  if (options.rotary) {
    plan.rotary =
        make_rotary_table(*options.rotary, heads.rope_size > 0 ? heads.rope_size : heads.head_size);
  }
  return plan;
}

void place_queries(Plan& plan, const AttentionOptions& options) {
  const std::vector<Request>& requests = plan.passes.back().requests;
  const int64_t count = std::ssize(requests);
  if (count > 0) plan.positions.reserve(requests.back().first_token + requests.back().queries);

  const std::vector<int64_t> offsets = read_offsets({"query_offset", options.query_offset}, count);
  for (int64_t index = 0; index < count; ++index) {
    const Request& request = requests[index];
    const int64_t first =
        options.query_offset ? offsets[index] : request.keys.end - request.queries;
    for (int64_t query = 0; query < request.queries; ++query) {
      plan.positions.push_back(first + query);
    }
  }
  if (!options.rotary) return;

  // Only the difference of two positions reaches a score, so keys are never shifted.
  const auto of_queries =
      read_offsets({"rotary.query_offset", options.rotary->query_offset}, count);
  const auto of_keys = read_offsets({"rotary.key_offset", options.rotary->key_offset}, count);
  std::vector<int64_t>& shifts = plan.rotary.query_shifts;
  for (int64_t index = 0; index < count; ++index) {
    shifts.insert(shifts.end(), requests[index].queries, of_queries[index] - of_keys[index]);
  }
}

}  // namespace foveal
