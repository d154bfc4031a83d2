#pragma once

#include "model/block.hpp"
#include "model/geometry.hpp"

namespace foveal {

struct SelfAttention final : Block {
  struct Kind {
    bool head_norms = false;
    bool gated = false;  // each head's query is followed by the logits of a gate on its output
    bool keys_as_values = false;
    const SelfAttention* owner = nullptr;  // of the cache, if this layer has no keys of its own
  };

  SelfAttention(Geometry& geometry, const Kind& kind)
      : geometry(geometry),
        kind(kind),
        layer(kind.owner ? kind.owner->layer : geometry.add_layer()) {}

  Reach reach() const override { return kind.owner ? Reach::kReadsCache : Reach::kWritesCache; }
  void constrain() const override { geometry.constrain(Placer::block_of(*output)); }

  void place(Placer& placer) override {
    const int64_t size = geometry.heads().head_size;
    const Range own = geometry.own_heads();
    const Range keys = features_of(geometry.own_key_heads(), size);
    placer.outputs(query_key_value,
                   {{0, features_of(own, kind.gated ? 2 * size : size)}, {1, keys}, {2, keys}});
    placer.inputs(output, features_of(own, size));
    if (sinks) sinks = {slice(sinks, 0, own), sinks.memory};
  }

  int64_t measure(Footprint& footprint) const override {
    footprint.add(*query_key_value);
    footprint.add(*output);
    return floats({query_key_value->outputs, output->inputs, output->outputs}) +
           floats({output->inputs}) * (int{kind.gated} + int{bool{value_norm}});
  }

  void run(Forward& forward) override {
    const int64_t heads = geometry.heads().query_heads;
    const int64_t size = geometry.heads().head_size;
    const int64_t each = kind.gated ? 2 * size : size;
    const Tensor all =
        forward.project("query, key, value", forward.residual, norm, *query_key_value);
    if (kind.owner == nullptr) store(forward, slice(all, 1, {heads * each, all.shape[1]}));

    const Tensor queries = heads_of(all, heads, each);
    Tensor attended = forward.take(forward.step.size(), output->inputs);
    forward.attend(geometry.plan(), {geometry.rotated(slice(queries, 2, {0, size}), &query_norm)},
                   geometry.cache(layer), sinks, heads_of(attended, heads, size));
    if (kind.gated) {
      const Blend gating{.x = heads_of(attended, heads, size),
                         .activation = Blend::kSigmoid,
                         .gate = slice(queries, 2, {size, each})};
      attended = forward.take(forward.step.size(), output->inputs);
      forward.blend(gating, heads_of(attended, heads, size));
    }
    forward.add_to_residual("attention output", attended, *output, output_norm);
  }

  Geometry& geometry;
  Kind kind;
  size_t layer;
  Norm norm;
  std::shared_ptr<Weights> query_key_value;
  Norm query_norm, key_norm, value_norm;  // of each head
  Array sinks;
  std::shared_ptr<Weights> output;
  Norm output_norm;

 private:
  void store(Forward& forward, const Tensor& keys_and_values) const {
    const int64_t heads = geometry.heads().kv_heads;
    const int64_t size = geometry.heads().head_size;
    Tensor values = heads_of(keys_and_values, heads, size, kind.keys_as_values ? 0 : heads * size);
    if (value_norm) {
      const Blend normalizing{values, &value_norm};
      values = heads_of(forward.take(forward.step.size(), heads * size), heads, size);
      forward.blend(normalizing, values);
    }
    forward.store({geometry.rotated(heads_of(keys_and_values, heads, size), &key_norm)}, values,
                  geometry.slots(), geometry.cache(layer));
  }
};

}  // namespace foveal
