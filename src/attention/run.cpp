#include "attention/run.hpp"

#include <vector>

#include "attention/checks.hpp"
#include "attention/key_indices.hpp"
#include "attention/mask_tiles.hpp"

namespace foveal {
namespace {

void check_mask(const Tensor& mask, const MaskShape& shape) {
  const auto sizes = std::span(shape.sizes).last(shape.rank);
  bool fits = mask.rank <= shape.rank;
  for (int back = 1; fits && back <= mask.rank; ++back) {
    const int64_t size = mask.shape[mask.rank - back];
    fits = size == 1 || size == sizes[shape.rank - back];
  }
  require(fits, "mask has shape ", shape_of(mask), ", but must broadcast to ", Shape{sizes}, ": ",
          shape.axes);
}

Array allocate_tiles(const Tensor& mask, const Execution& execution) {
  Tensor tiles = mask_tiles_for(mask);
  if (mask.device != Device::kCpu) {
    return device_backend(mask.device).scratch(tiles.dtype, shape_of(tiles).sizes, execution);
  }
  auto memory = std::make_shared<std::vector<MaskTile>>(count_elements(tiles));
  tiles.data = memory->data();
  return {tiles, std::move(memory)};
}

Rows per_head(const Argument& values, int64_t heads) {
  if (!values) return {};
  values.has_shape({heads}, "[query heads]");
  return Rows(insert_axis(insert_axis(insert_axis(*values, 0), 2), 3));
}

}  // namespace

void check_tensors(const AttentionTensors& tensors) {
  const Device device = tensors.q.device;
  const Argument q = Argument("q", tensors.q).holds(kStorageTypes, device);
  const Argument k = Argument("k", tensors.k).holds(kStorageTypes, device);
  const Argument v = Argument("v", tensors.v).holds(kStorageTypes, device);
  const Argument q_rope = Argument("q_rope", tensors.q_rope).holds(kStorageTypes, device);
  const Argument k_rope = Argument("k_rope", tensors.k_rope).holds(kStorageTypes, device);
  const Argument mask = Argument("mask", tensors.mask).holds(kMaskTypes, device);
  const Argument tiles = Argument("mask_tiles", tensors.mask_tiles).holds(kUint8Only, device);
  const Argument slopes = Argument("alibi_slopes", tensors.alibi_slopes).holds(kFloatTypes, device);
  const Argument sinks = Argument("sinks", tensors.sinks).holds(kFloatTypes, device);
  const Argument lists = Argument("key_indices", tensors.key_indices).holds(kIndexTypes, device);
  const Argument out = Argument("out", tensors.out).holds(kFloatTypes, device);
  const Argument lse = Argument("lse", tensors.lse).holds(kFloat32Only, device);

  require(bool{q_rope} == bool{k_rope}, "q_rope and k_rope must be given together, got only ",
          q_rope ? "q_rope" : "k_rope");
  require(mask || !tiles, "mask_tiles was given, but needs its mask too");
  check_finite("k_scale", tensors.k_scale);
  check_finite("v_scale", tensors.v_scale);
  out.is_apart_from({q, k, v, q_rope, k_rope, mask, tiles, slopes, sinks, lists});
  lse.is_apart_from({q, k, v, q_rope, k_rope, mask, tiles, slopes, sinks, lists, out});
}

void check_tensors(const IndexerTensors& tensors) {
  const Device device = tensors.q.device;
  const Argument q = Argument("q", tensors.q).holds(kStorageTypes, device);
  const Argument k = Argument("k", tensors.k).holds(kStorageTypes, device);
  const Argument weights = Argument("weights", tensors.weights).holds(kFloatTypes, device);
  Argument("out", tensors.out).holds(kInt32Only, device).is_apart_from({q, k, weights});
}

void run_selection(const Plan& plan, const Selection& selection, Device device,
                   const Execution& execution) {
  require(plan.heads.kv_heads == 1 && plan.heads.rope_size == 0,
          "select_keys needs one KV head, whose keys are of one part");
  require(plan.softcap == 0 && !plan.rotary && plan.passes.size() == 1 && plan.scale > 0,
          "select_keys takes no softcap, rotary or prefixes, and no scale below or at 0");
  check_range("the last axis of out", selection.out.size, 1, kMaxListedKeys);
  for (const Request& request : plan.passes[0].requests) {
    check_range("the number of keys of a request", request.keys.end, 0, INT32_MAX - 1);
  }
  backend_for(device).select_keys(plan, selection, execution);
}

void run_problem(const Plan& plan, Problem problem, const AttentionTensors& tensors,
                 const MaskShape& mask_shape, const Execution& execution) {
  AttentionBackend& backend = backend_for(tensors.q.device);
  problem.alibi_slopes = per_head({"alibi_slopes", tensors.alibi_slopes}, plan.heads.query_heads);
  problem.sinks = per_head({"sinks", tensors.sinks}, plan.heads.query_heads);
  problem.k_scale = tensors.k_scale;
  problem.v_scale = tensors.v_scale;
  check_finite("scale times k_scale", plan.scale * tensors.k_scale);

  if (tensors.key_indices) {
    require(execution.plan_buffer.empty(),
            "key_indices are checked on the host, so they cannot go with a plan_buffer");
    problem.key_indices = checked_key_indices(plan, *tensors.key_indices);
  }

  Array own_tiles;
  if (tensors.mask) {
    check_mask(*tensors.mask, mask_shape);
    problem.mask = Rows(with_rank(*tensors.mask, 4));
    if (tensors.mask_tiles) {
      check_mask_tiles(with_rank(*tensors.mask, 2), {"mask_tiles", tensors.mask_tiles});
      if (!plan.lists) problem.mask_tiles = Rows(with_rank(*tensors.mask_tiles, 4));
    } else if (!plan.lists) {  // whose keys lie in no tiles
      // A mask that the caller has expanded is classified once, not once for every copy.
      const Tensor mask = without_repeats(with_rank(*tensors.mask, 4));
      own_tiles = allocate_tiles(mask, execution);
      backend.classify_mask(mask, own_tiles, execution);
      problem.mask_tiles = Rows(own_tiles);
    }
  }
  backend.attend(plan, problem, execution);
}

}  // namespace foveal
