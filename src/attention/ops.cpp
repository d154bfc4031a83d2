#include "foveal/ops.hpp"

#include "attention/checks.hpp"
#include "attention/mask_tiles.hpp"

namespace foveal {

void classify_mask(const Tensor& mask, const Tensor& tiles, const Execution& execution) {
  const Argument input = Argument("mask", mask).holds(kMaskTypes, mask.device);
  const Argument output = Argument("tiles", tiles).holds(kUint8Only, mask.device);
  require(mask.rank >= 2, "mask has shape ", shape_of(mask),
          ", but needs at least 2 axes: [..., queries, keys]");
  check_mask_tiles(mask, output);
  output.is_apart_from({input});
  backend_for(mask.device).classify_mask(mask, tiles, execution);
}

void merge_states(std::span<const AttentionState> states, const AttentionState& result,
                  const Execution& execution) {
  require(!states.empty(), "states is empty, but needs at least one state");
  const Device device = result.out.device;
  const Argument out = Argument("out", result.out).holds(kFloatTypes, device);
  const Argument lse = Argument("lse", result.lse).holds(kFloat32Only, device);
  require(out->rank >= 1 && out->shape[out->rank - 1] >= 1, "out has shape ", shape_of(*out),
          ", but needs a last axis of values");
  const auto shape = shape_of(*out).sizes;
  const auto rows = shape.first(shape.size() - 1);
  for (size_t index = 0; index < states.size(); ++index) {
    const std::string name = "states[" + std::to_string(index) + "]";
    const std::string out_name = name + ".out";
    const std::string lse_name = name + ".lse";
    const Argument state_out(out_name, states[index].out);
    const Argument state_lse(lse_name, states[index].lse);
    state_out.holds(kFloatTypes, device).has_shape(shape, "that of every other state");
    state_lse.holds(kFloat32Only, device).has_shape(rows, "that of out without its last axis");
    out.is_same_as_or_apart_from(state_out).is_apart_from({state_lse});
    lse.is_same_as_or_apart_from(state_lse).is_apart_from({state_out});
  }
  lse.has_shape(rows, "that of out without its last axis").is_apart_from({out});
  backend_for(device).merge_states(states, result, execution);
}

void softcap(const Tensor& x, double cap, const Tensor& out, const Execution& execution) {
  const Argument input = Argument("x", x).holds(kFloatTypes, x.device);
  Argument("out", out)
      .holds(kFloatTypes, x.device)
      .has_shape(shape_of(x).sizes, "that of x")
      .is_same_as_or_apart_from(input);
  check_positive("cap", cap);
  backend_for(x.device).softcap(with_rank(x, 1), static_cast<float>(cap), with_rank(out, 1),
                                execution);
}

}  // namespace foveal
