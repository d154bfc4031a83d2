#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "core/error.hpp"
#include "foveal/ops.hpp"
#include "foveal/plan.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"

namespace foveal::python {
namespace {

using namespace nb::literals;
using Guard = nb::call_guard<Unlocked>;
using Optional = const std::optional<View>&;
using State = std::pair<View, View>;

/// A struct of tensors, and the arrays that they point into.
template <class Struct>
struct Held {
  Struct value;
  std::vector<nb::ndarray<nb::ro>> arrays;
  std::vector<DeviceArray> device_arrays;
  Execution execution;

  Tensor hold(const View& view) {
    if (view.stream != 0) execution = view.execution();
    arrays.push_back(view.array);
    if (view.device_array) device_arrays.push_back(*view.device_array);
    return view.tensor;
  }
  std::optional<Tensor> hold(Optional view) {
    return view ? std::optional(hold(*view)) : std::nullopt;
  }
};

using Options = Held<AttentionOptions>;
using Tensors = Held<AttentionTensors>;

std::optional<Tensor> tensor_of(Optional view) {
  return view ? std::optional(view->tensor) : std::nullopt;
}

KvLayout layout(bool heads_first) { return heads_first ? KvLayout::kHND : KvLayout::kNHD; }

Execution with_plan_buffer(Execution execution, const View& buffer) {
  const Tensor& bytes = buffer.tensor;
  require(bytes.device == Device::kCuda && bytes.dtype == DType::kUint8 && bytes.rank == 1 &&
              bytes.strides[0] == 1,
          "plan_buffer must be a contiguous uint8 array of one axis, on cuda");
  execution.plan_buffer = {static_cast<std::byte*>(bytes.data),
                           static_cast<size_t>(bytes.shape[0])};
  return execution;
}

void bind_structs(nb::module_& module) {
  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* self, std::optional<double> scale, bool causal, std::optional<int64_t> left,
             std::optional<int64_t> right, std::optional<double> softcap, Optional query_offset) {
            new (self) Options();
            self->value = {scale, causal, {left, right}, softcap, {}, self->hold(query_offset)};
          },
          "scale"_a.none(), "causal"_a, "left"_a.none(), "right"_a.none(), "softcap"_a.none(),
          "query_offset"_a.none())
      .def(
          "set_rotary",
          [](Options& self, double theta, double scale, bool interleaved, Optional query_offset,
             Optional key_offset) {
            self.value.rotary = {theta, scale, interleaved, self.hold(query_offset),
                                 self.hold(key_offset)};
          },
          "theta"_a, "scale"_a, "interleaved"_a, "query_offset"_a.none(), "key_offset"_a.none());

  nb::class_<Tensors>(module, "Tensors")
      .def("__init__", [](Tensors* self, const View& q, const View& k, const View& v,
                          const View& out, Optional lse, Optional mask, Optional mask_tiles,
                          Optional alibi_slopes, Optional sinks, Optional q_rope, Optional k_rope,
                          Optional key_indices, double k_scale, double v_scale) {
        Tensors& held = *new (self) Tensors();
        held.arrays.reserve(8);
        held.value = {
            held.hold(q),     held.hold(k),          held.hold(v),          held.hold(out),
            held.hold(lse),   held.hold(mask),       held.hold(mask_tiles), held.hold(alibi_slopes),
            held.hold(sinks), held.hold(q_rope),     held.hold(k_rope),     k_scale,
            v_scale,          held.hold(key_indices)};
      });

  nb::class_<Held<Keys>>(module, "Keys")
      .def_static("ragged",
                  [](const View& indptr) {
                    Held<Keys> keys;
                    keys.value = RaggedKeys{keys.hold(indptr)};
                    return keys;
                  })
      .def_static("paged", [](const View& indptr, const View& indices, const View& lengths,
                              int64_t page_size) {
        Held<Keys> keys;
        keys.value =
            PageTable{keys.hold(indptr), keys.hold(indices), keys.hold(lengths), page_size};
        return keys;
      });
  nb::class_<Heads>(module, "Heads").def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t>());
  nb::class_<Schedule>(module, "Schedule").def(nb::init<bool, int64_t, int64_t, int>());
}

void bind_plan(nb::module_& module) {
  nb::class_<WorkItem>(module, "WorkItem",
                       "Some rows of a request over some of its keys. A row is one query token of "
                       "one query head; `heads` counts KV heads.")
      .def_ro("level", &WorkItem::level)
      .def_ro("request", &WorkItem::request)
      .def_ro("first_head", &WorkItem::first_head)
      .def_ro("heads", &WorkItem::heads)
      .def_ro("first_row", &WorkItem::first_row)
      .def_ro("rows", &WorkItem::rows)
      .def_ro("first_key", &WorkItem::first_key)
      .def_ro("keys", &WorkItem::keys)
      .def_ro("valid", &WorkItem::valid);

  nb::class_<AttentionPlan>(module, "Plan")
      .def("__init__",
           [](AttentionPlan* self, const View& query_indptr, const Held<Keys>& keys,
              const std::vector<std::pair<View, Held<Keys>>>& prefixes, bool heads_first,
              const Heads& heads, const Options& options, const Schedule& schedule) {
             Batch batch{query_indptr.tensor, keys.value, {}, layout(heads_first)};
             for (const auto& [indptr, shared] : prefixes) {
               batch.prefixes.push_back({indptr.tensor, shared.value});
             }
             const Unlocked unlocked;
             new (self) AttentionPlan(batch, heads, options.value, schedule);
           })
      .def(
          "run",
          [](const AttentionPlan& self, const Tensors& tensors, const View* buffer) {
            self.run(tensors.value,
                     buffer ? with_plan_buffer(tensors.execution, *buffer) : tensors.execution);
          },
          "tensors"_a, "plan_buffer"_a.none(), Guard())
      .def(
          "select_keys",
          [](const AttentionPlan& self, const View& q, const View& k, Optional weights,
             const View& out) {
            self.select_keys({q.tensor, k.tensor, tensor_of(weights), out.tensor}, q.execution());
          },
          "q"_a, "k"_a, "weights"_a.none(), "out"_a, Guard())
      .def(
          "upload",
          [](const AttentionPlan& self, const View& buffer) {
            self.upload(with_plan_buffer(buffer.execution(), buffer));
          },
          Guard())
      .def("work_items", &AttentionPlan::work_items);
}

}  // namespace

void bind_attention(nb::module_& module) {
  bind_structs(module);
  bind_plan(module);
  module.def(
      "attention",
      [](const Tensors& tensors, const Options& options, Optional key_lengths) {
        attention(tensors.value, options.value, tensor_of(key_lengths), tensors.execution);
      },
      "tensors"_a, "options"_a, "key_lengths"_a.none(), Guard());
  module.def(
      "select_keys",
      [](const View& q, const View& k, Optional weights, const View& out, const Options& options,
         Optional key_lengths) {
        select_keys({q.tensor, k.tensor, tensor_of(weights), out.tensor}, options.value,
                    tensor_of(key_lengths), q.execution());
      },
      "q"_a, "k"_a, "weights"_a.none(), "out"_a, "options"_a, "key_lengths"_a.none(), Guard());
  module.def(
      "append_kv",
      [](const View& k, const View& v, const View& k_cache, const View& v_cache, double k_scale,
         double v_scale, const View& indptr, const Held<Keys>& pages, bool heads_first) {
        append_kv({k.tensor, v.tensor, k_cache.tensor, v_cache.tensor, k_scale, v_scale},
                  indptr.tensor, std::get<PageTable>(pages.value), layout(heads_first),
                  k.execution());
      },
      Guard());
  module.def(
      "classify_mask",
      [](const View& mask, const View& tiles) {
        classify_mask(mask.tensor, tiles.tensor, mask.execution());
      },
      Guard());
  module.def(
      "merge_states",
      [](const std::vector<State>& given, const View& out, const View& lse) {
        std::vector<AttentionState> states;
        states.reserve(given.size());
        for (const State& state : given)
          states.push_back({state.first.tensor, state.second.tensor});
        merge_states(states, {out.tensor, lse.tensor}, out.execution());
      },
      Guard());
  module.def(
      "softcap",
      [](const View& x, double cap, const View& out) {
        softcap(x.tensor, cap, out.tensor, x.execution());
      },
      Guard());
  module.def(
      "gated_delta_rule",
      [](const View& q, const View& k, const View& v, const View& log_decay, const View& beta,
         const View& state, const View& out, std::optional<double> scale, bool normalize) {
        gated_delta_rule(
            {q.tensor, k.tensor, v.tensor, log_decay.tensor, beta.tensor, state.tensor, out.tensor},
            {scale, normalize}, q.execution());
      },
      Guard());
  module.attr("MASK_TILE_QUERIES") = kMaskTileQueries;
  module.attr("MASK_TILE_KEYS") = kMaskTileKeys;
}

}  // namespace foveal::python
