#pragma once

#include "model/block.hpp"
#include "model/geometry.hpp"

namespace foveal {

struct SelfAttention final : Block {
  explicit SelfAttention(Geometry& geometry) : geometry(geometry), layer(geometry.add_layer()) {}

  int64_t measure(Footprint& footprint) const override {
    footprint.add(*query_key_value);
    footprint.add(*output);
    return floats({query_key_value->outputs, output->inputs, output->outputs});
  }

  void run(Forward& forward) override {
    const auto& [query_heads, kv_heads, size, value_size, rope_size] = geometry.heads();
    const Tensor all =
        forward.project("query, key, value", forward.residual, norm, *query_key_value);
    const Tensor queries = heads_of(all, query_heads, size);
    const Tensor keys = heads_of(all, kv_heads, size, query_heads * size);
    const Tensor values = heads_of(all, kv_heads, size, (query_heads + kv_heads) * size);
    const Tensor attended = forward.take(forward.step.size(), output->inputs);

    const Cache& cache = geometry.cache(layer);
    forward.store({geometry.rotated(keys, &key_norm)}, values, geometry.slots(), cache);
    forward.attend(geometry.plan(), {geometry.rotated(queries, &query_norm)}, cache, sinks,
                   heads_of(attended, query_heads, size));
    forward.add_to_residual("attention output", attended, *output, output_norm);
  }

  Geometry& geometry;
  size_t layer;
  Norm norm;
  std::shared_ptr<Weights> query_key_value;
  Norm query_norm, key_norm;  // of each head
  Array sinks;
  std::shared_ptr<Weights> output;
  Norm output_norm;
};

}  // namespace foveal
