#include <cmath>

#include "attention/checks.hpp"
#include "foveal/ops.hpp"

namespace foveal {

void gated_delta_rule(const DeltaTensors& tensors, const DeltaOptions& options,
                      const Execution& execution) {
  const Device device = tensors.q.device;
  const Argument q = Argument("q", tensors.q).holds(kFloatTypes, device);
  const Argument k = Argument("k", tensors.k).holds(kFloatTypes, device);
  const Argument v = Argument("v", tensors.v).holds(kFloatTypes, device);
  const Argument log_decay = Argument("log_decay", tensors.log_decay).holds(kFloatTypes, device);
  const Argument beta = Argument("beta", tensors.beta).holds(kFloatTypes, device);
  const Argument state = Argument("state", tensors.state).holds(kFloat32Only, device);
  const Argument out = Argument("out", tensors.out).holds(kFloatTypes, device);
  q.has_rank(4, "[batch, key heads, tokens, key size]");
  v.has_rank(4, "[batch, heads, tokens, value size]");
  const auto [batch, key_heads, tokens, key_size] =
      std::array{q->shape[0], q->shape[1], q->shape[2], q->shape[3]};
  const int64_t heads = v->shape[1];
  const int64_t value_size = v->shape[3];
  k.has_shape(shape_of(*q).sizes, "that of q");
  v.has_shape({batch, heads, tokens, value_size}, "the batch and tokens of q");
  out.has_shape(shape_of(*v).sizes, "that of v");
  for (const Argument& gate : {log_decay, beta}) {
    gate.has_shape({batch, heads, tokens}, "[batch, heads, tokens]");
  }
  state.has_shape({batch, heads, key_size, value_size}, "[batch, heads, key size, value size]");
  require(key_heads > 0 && heads % key_heads == 0, "v has ", heads,
          " heads, but needs a multiple of the ", key_heads, " of q");
  check_range("the key size", key_size, 1, kMaxDeltaSize);
  check_range("the value size", value_size, 1, kMaxDeltaSize);
  check_range("the batch", batch, 0, INT32_MAX);
  check_range("the number of tokens", tokens, 0, INT32_MAX - kDeltaChunk);
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(key_size)));
  check_finite("scale", scale);
  state.is_apart_from({q, k, v, log_decay, beta});
  out.is_apart_from({q, k, v, log_decay, beta, state});
  if (count_elements(*out) == 0) return;

  std::vector<DeltaJob> jobs;
  for (int32_t entry = 0; entry < batch; ++entry) {
    for (int32_t round = 0, token = 0; token < tokens; token += kDeltaChunk) {
      const auto count = static_cast<int32_t>(std::min(kDeltaChunk, tokens - token));
      jobs.push_back({round++, entry, token, count, 0, entry, entry, -1});
    }
  }
  backend_for(device).apply_delta_rule({.jobs = jobs,
                                        .q = *q,
                                        .k = *k,
                                        .v = *v,
                                        .out = *out,
                                        .log_decay = insert_axis(*log_decay, 3),
                                        .beta = insert_axis(*beta, 3),
                                        .states = *state,
                                        .scale = static_cast<float>(scale),
                                        .normalizes = options.normalize},
                                       execution);
}

}  // namespace foveal
