#include "model/self_attention.hpp"

#include <cmath>

namespace foveal {

const Geometry::Prepared& Geometry::prepare(const Forward& forward) {
  if (prepared_ && prepared_->serial == forward.serial) return *prepared_;
  const Step& step = forward.step;
  const int64_t size = heads_.head_size;
  std::vector<float> table(step.size() * size);
  for (int64_t token = 0; token < step.size(); ++token) {
    for (int64_t pair = 0; pair < size / 2; ++pair) {
      const double angle = static_cast<double>(step.positions[token]) * frequencies_[pair];
      table[token * size + pair] = static_cast<float>(std::cos(angle));
      table[token * size + size / 2 + pair] = static_cast<float>(std::sin(angle));
    }
  }
  if (!rotations_.memory) {
    rotations_ = forward.backend.allocate(DType::kFloat32, {Step::kMaxTokens, size});
  }
  const Tensor rotations = rotations_.first(step.size());
  forward.backend.write({table.data(), DType::kFloat32, {step.size(), size}}, rotations);
  return prepared_.emplace(
      Prepared{AttentionPlan(step.batch(), heads_, {.causal = true}), rotations, forward.serial});
}

void SelfAttention::add_cost(Cost& cost) const {
  const Heads& heads = geometry->heads();
  cost.add(*query_key_value);
  cost.add(*output);
  cost.key_operations += 4 * heads.query_heads * heads.head_size;
  cost.cache_elements += 2 * heads.kv_heads * heads.head_size;
  cost.head_features = std::max(cost.head_features, heads.query_heads * heads.head_size);
}

void SelfAttention::allocate_cache(ModelBackend& backend, DType dtype, int64_t pages) {
  const Heads& heads = geometry->heads();
  for (Array* cache : {&keys, &values}) {
    *cache = backend.allocate(dtype, {pages, heads.kv_heads, Step::kPageSize, heads.head_size});
  }
}

void SelfAttention::run(const Forward& forward) {
  const Heads& heads = geometry->heads();
  const Activations& activations = forward.activations;
  const int64_t tokens = forward.step.size();
  const auto by_head = [&](const Array& memory) {
    return Forward::view(memory, {tokens, heads.query_heads, heads.head_size});
  };
  const Geometry::Prepared& prepared = geometry->prepare(forward);
  const Tensor queries = by_head(activations.queries);

  forward.backend.split_heads({forward.project(forward.normed(norm), *query_key_value),
                               prepared.rotations, activations.slots, queries, keys, values});
  prepared.plan.run({queries, keys, values, by_head(activations.attended)});
  forward.add_to_residual(Forward::view(activations.attended, {tokens, output->inputs}), *output);
}

}  // namespace foveal
