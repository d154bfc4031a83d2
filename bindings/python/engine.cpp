#include "foveal/engine.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "model/architecture.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"

namespace foveal::python {
namespace {

using namespace nb::literals;
using Inboxes = nb::typed<nb::dict, int64_t, nb::typed<nb::list, Progress>>;

void bind_structs(nb::module_& module) {
  nb::class_<Sampling>(module, "Sampling")
      .def(nb::init<const Sampling&>())
      .def_rw("repetition_penalty", &Sampling::repetition_penalty)
      .def_rw("presence_penalty", &Sampling::presence_penalty)
      .def_rw("frequency_penalty", &Sampling::frequency_penalty)
      .def_rw("temperature", &Sampling::temperature)
      .def_rw("top_k", &Sampling::top_k)
      .def_rw("top_p", &Sampling::top_p)
      .def_rw("min_p", &Sampling::min_p)
      .def_rw("seed", &Sampling::seed);
  nb::enum_<Finish>(module, "Finish")
      .value("NONE", Finish::kNone)
      .value("STOP", Finish::kStop)
      .value("LENGTH", Finish::kLength)
      .value("NOT_FINITE", Finish::kNotFinite);
  nb::class_<Progress>(module, "Progress")
      .def_ro("prefilled", &Progress::prefilled)
      .def_ro("token", &Progress::token)
      .def_ro("finish", &Progress::finish);
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_ro("vocabulary", &ModelInfo::vocabulary)
      .def_ro("context", &ModelInfo::context)
      .def_ro("cache_tokens", &ModelInfo::cache_tokens)
      .def_prop_ro("weight_dtype", [](const ModelInfo& self) { return name_of(self.weight_dtype); })
      .def_prop_ro("kv_dtype", [](const ModelInfo& self) { return name_of(self.kv_dtype); })
      .def_ro("sampling", &ModelInfo::sampling)
      .def_ro("end_tokens", &ModelInfo::end_tokens)
      .def_ro("weight_bytes", &ModelInfo::weight_bytes)
      .def_ro("layer_operations", &ModelInfo::layer_operations)
      .def_ro("attention_operations", &ModelInfo::attention_operations)
      .def_ro("kv_bytes", &ModelInfo::kv_bytes);
}

template <class Call>
auto unlocked(const Call& call) {
  const Unlocked guard;
  return call();
}

/// Delivers here, since a Ctrl-C on the way back to Python would lose other callers' tokens.
void step(Engine& engine, const Inboxes& inboxes) {
  for (const Progress& progress : unlocked([&] { return engine.step(); })) {
    const nb::int_ id(progress.id);
    if (inboxes.contains(id)) nb::borrow<nb::list>(inboxes[id]).append(progress);
  }
}

nb::ndarray<nb::numpy, float> logits(Engine& engine, const std::vector<int64_t>& tokens) {
  using Floats = std::vector<float>;
  auto* values = new Floats(unlocked([&] { return engine.logits(tokens); }));
  const nb::capsule owner(values, [](void* owned) noexcept { delete static_cast<Floats*>(owned); });
  return {values->data(), {tokens.size(), values->size() / tokens.size()}, owner};
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_structs(module);
  module.attr("MAX_STEP_SEQUENCES") = Step::kMaxOutputs;
  module.def("check_architecture",
             [](const std::filesystem::path& config) { find_architecture(Config(config)); });
  nb::class_<Engine>(module, "Engine")
      .def(
          "__init__",
          [](Engine* self, const std::filesystem::path& folder,
             std::optional<std::string_view> kv_dtype, std::optional<int64_t> context,
             std::optional<int64_t> cache_bytes) {
            EngineOptions options{.context = context, .cache_bytes = cache_bytes};
            if (kv_dtype) options.kv_dtype = dtype_named("kv_dtype", *kv_dtype);
            new (self) Engine(folder, options);
          },
          "folder"_a, "kv_dtype"_a.none(), "context"_a.none(), "cache_bytes"_a.none(),
          nb::call_guard<Unlocked>())
      .def_prop_ro("info", &Engine::info)
      .def(
          "submit",
          [](Engine& self, std::vector<int64_t> prompt, const Sampling& sampling,
             std::optional<int64_t> max_tokens, std::vector<int64_t> end_tokens) {
            return self.submit({std::move(prompt), sampling, max_tokens, std::move(end_tokens)});
          },
          "prompt"_a, "sampling"_a, "max_tokens"_a.none(), "end_tokens"_a)
      .def("cancel", &Engine::cancel)
      .def("step", step)
      .def("logits", logits);
}

}  // namespace foveal::python
