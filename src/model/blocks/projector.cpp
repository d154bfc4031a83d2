#include "model/blocks/projector.hpp"

namespace foveal::engine {
namespace {

struct ProjectorLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& /*out*/, bool /*add*/) const {
    Tensor merged = merge(forward, x);
    const auto like = [&](int64_t features) {
      return forward.arena.take(merged.shape[0], features);
    };
    if (shift) {
      const auto for_each_token = [&](Tensor row) {
        row.shape[0] = merged.shape[0];
        row.strides[0] = 0;
        return row;
      };
      forward.norm_gate_add({.x = for_each_token(shift), .kept = 1}, merged);
      const NormGateAdd scaling{
          .x = merged, .activation = NormGateAdd::kLinear, .gate = for_each_token(gain)};
      merged = like(merged.shape[1]);
      forward.norm_gate_add(scaling, merged);
    }
    const Tensor inner = hidden ? like(hidden->outputs) : merged;
    if (hidden) forward.project("projector", merged, merged_norm, *hidden, inner, false);
    const Range own = Range{0, output->outputs}.shift(spec.part * output->outputs);
    forward.project("projector", inner, hidden ? Norm() : merged_norm, *output,
                    slice(forward.image_embeddings, 1, own), false);
  }

  Tensor merge(Forward& forward, const Tensor& x) const {
    const int64_t tokens = x.shape[0] / spec.patches;
    const int64_t width = x.shape[1];
    Tensor groups = heads_of(x, spec.patches, width);  // [tokens, patches, width]
    groups.shape[0] = tokens;
    groups.strides[1] = x.strides[0];
    groups.strides[0] = spec.patches * x.strides[0];
    const int64_t apart = spec.pooling_factor ? 1 : spec.patches;
    const Tensor merged = forward.arena.take(tokens, apart * width);
    for (int64_t first = 0; first < spec.patches; first += apart) {
      forward.norm_gate_add({.x = slice(groups, 1, {first, first + apart}),
                             .norm = &norm,
                             .factor = spec.pooling_factor.value_or(1),
                             .kept = first > 0 ? 1.0F : 0.0F},
                            heads_of(merged, apart, width));
    }
    return merged;
  }

  const Projector& spec;
  Norm norm, merged_norm;
  Array shift, gain;
  Placer::Placed hidden, output;
};

}  // namespace

Layer Projector::place(Placer& placer) const {
  return ProjectorLayer{*this,
                        placer.place(norm),
                        placer.place(merged_norm),
                        placer.place(shift, {1, std::ssize(shift)}),
                        placer.place(gain, {1, std::ssize(gain)}),
                        hidden ? placer.replicated(*hidden) : nullptr,
                        placer.replicated(output)};
}

}  // namespace foveal::engine
