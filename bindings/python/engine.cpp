#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "engine/backends.hpp"
#include "engine/runner.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"

namespace foveal::python {
namespace {

using namespace nb::literals;
using Inboxes = nb::typed<nb::dict, int64_t, nb::typed<nb::list, Progress>>;

void constrain(Generation& generation, std::function<nb::bytes(std::optional<int64_t>)> allowed) {
  generation.allowed_tokens = [allowed = std::move(allowed)](std::optional<int64_t> last) {
    const nb::gil_scoped_acquire lock;
    const nb::bytes bits = allowed(last);
    const auto* first = static_cast<const uint8_t*>(bits.data());
    return std::vector(first, first + bits.size());
  };
}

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
      .value("NOT_FINITE", Finish::kNotFinite)
      .value("OUT_OF_MEMORY", Finish::kOutOfMemory);
  nb::class_<Generation>(module, "Generation")
      .def(nb::init<std::vector<int64_t>, Sampling, std::optional<int64_t>, std::vector<int64_t>>(),
           "prompt"_a, "sampling"_a, "max_tokens"_a.none(), "end_tokens"_a)
      .def_rw("logit_bias", &Generation::logit_bias)
      .def_rw("scores", &Generation::scores)
      .def_rw("score_prompt", &Generation::score_prompt)
      .def("constrain", constrain);
  nb::class_<Score>(module, "Score")
      .def_ro("logprob", &Score::logprob)
      .def_ro("likeliest", &Score::likeliest);
  nb::class_<Load>(module, "Load")
      .def_ro("running", &Load::running)
      .def_ro("waiting", &Load::waiting)
      .def_ro("pages", &Load::pages)
      .def_ro("used_pages", &Load::used_pages)
      .def_ro("evictable_pages", &Load::evictable_pages);
  nb::class_<Progress>(module, "Progress")
      .def_ro("cached", &Progress::cached)
      .def_prop_ro("scores", [](const Progress& self) { return self.scores; })
      .def_ro("prefilled", &Progress::prefilled)
      .def_ro("token", &Progress::token)
      .def_ro("finish", &Progress::finish);
  nb::class_<ModelInfo>(module, "ModelInfo")
      .def_ro("architecture", &ModelInfo::architecture)
      .def_ro("vocabulary", &ModelInfo::vocabulary)
      .def_ro("context", &ModelInfo::context)
      .def_ro("parameters", &ModelInfo::parameters)
      .def_ro("weight_format", &ModelInfo::weight_format)
      .def_prop_ro("kv_dtype", [](const ModelInfo& self) { return name_of(self.kv_dtype); })
      .def_ro("device", &ModelInfo::device)
      .def_ro("experts_mapped", &ModelInfo::experts_mapped)
      .def_ro("sampling", &ModelInfo::sampling)
      .def_ro("end_tokens", &ModelInfo::end_tokens);
  nb::class_<Footprint>(module, "Footprint")
      .def_ro("weight_bytes", &Footprint::weight_bytes)
      .def_ro("expert_bytes", &Footprint::expert_bytes)
      .def_ro("working_bytes", &Footprint::working_bytes)
      .def_ro("layer_operations", &Footprint::layer_operations)
      .def_ro("tail_operations", &Footprint::tail_operations)
      .def("weight_bytes_read", &Footprint::weight_bytes_read)
      .def("cache_bytes_read", &Footprint::cache_bytes_read)
      .def("cache_bytes", &Footprint::cache_bytes)
      .def("attention_operations", &Footprint::attention_operations);
  nb::class_<OpRecord>(module, "OpRecord")
      .def_ro("name", &OpRecord::name)
      .def_prop_ro("dtype", [](const OpRecord& self) { return name_of(self.dtype); })
      .def_ro("operations", &OpRecord::operations)
      .def_ro("bytes", &OpRecord::bytes)
      .def_ro("seconds", &OpRecord::seconds);
}

EngineOptions make_options(std::optional<std::string_view> quantize,
                           std::optional<std::string_view> kv_dtype, std::optional<int64_t> context,
                           std::optional<int64_t> cache_bytes, std::optional<int64_t> ring,
                           int64_t keep, bool deterministic, bool lock, std::string_view device) {
  require(!quantize || quantize == "q8_0" || quantize == "q4_k", "quantize is '",
          quantize.value_or(""), "', but must be q8_0 or q4_k");
  return {.quantize = !quantize            ? Quantization::kNone
                      : quantize == "q8_0" ? Quantization::kQ8_0
                                           : Quantization::kQ4_K,
          .kv_dtype = kv_dtype ? std::optional(dtype_named("kv_dtype", *kv_dtype)) : std::nullopt,
          .context = context,
          .cache_bytes = cache_bytes,
          .ring = ring,
          .keep = keep,
          .deterministic = deterministic,
          .lock = lock,
          .device = device == "auto" ? std::nullopt : std::optional(device_named(device))};
}

template <class Call>
auto unlocked(const Call& call) {
  const Unlocked guard;
  return call();
}

/// Delivers here, since a Ctrl-C on the way back to Python would lose other callers' tokens.
void step(Runner& engine, const Inboxes& inboxes) {
  for (const Progress& progress : unlocked([&] { return engine.step(); })) {
    const nb::int_ id(progress.id);
    if (inboxes.contains(id)) nb::borrow<nb::list>(inboxes[id]).append(progress);
  }
}

using Logits = nb::ndarray<nb::numpy, float>;

Logits to_array(std::vector<float> floats, const Runner& engine) {
  using Floats = std::vector<float>;
  auto* values = new Floats(std::move(floats));
  const nb::capsule owner(values, [](void* owned) noexcept { delete static_cast<Floats*>(owned); });
  const auto vocabulary = static_cast<size_t>(engine.info().vocabulary);
  return {values->data(), {values->size() / vocabulary, vocabulary}, owner};
}

Logits logits(Runner& engine, const std::vector<int64_t>& tokens) {
  return to_array(unlocked([&] { return engine.logits(tokens); }), engine);
}

Logits feed(Runner& engine, const std::vector<int64_t>& tapes, const std::vector<int64_t>& tokens,
            int64_t outputs) {
  const auto values = unlocked([&] { return engine.feed(tapes, tokens, outputs); });
  return to_array({values.begin(), values.end()}, engine);
}

/// As feed() with one output, for its time alone.
Profile time_feed(Runner& engine, const std::vector<int64_t>& tapes,
                  const std::vector<int64_t>& tokens, bool profiled) {
  Profile profile;
  unlocked([&] { return engine.feed(tapes, tokens, 1, profiled ? &profile : nullptr); });
  return profile;
}

std::string gguf_metadata(const std::filesystem::path& path) {
  const Checkpoint checkpoint = Checkpoint::open(path);
  return checkpoint.metadata ? checkpoint.metadata->dump() : "{}";
}

/// Once a process has joined one, its engine is a rank's.
std::unique_ptr<Cluster> joined;

void bind_cluster(nb::module_& module) {
  nb::class_<Cluster>(module, "Cluster")
      .def_prop_ro("rank", [](const Cluster& self) { return self.rank().index; })
      .def_prop_ro("ranks", [](const Cluster& self) { return self.rank().count; })
      .def_prop_ro("ranks_here", &Cluster::ranks_here)
      .def("dismiss", &Relay::dismiss)
      .def("leave", &Cluster::leave);
  module.def(
      "join_cluster", [] { return (joined = join_cluster()).get(); }, nb::rv_policy::reference);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_structs(module);
  bind_cluster(module);
  module.attr("MAX_STEP_SEQUENCES") = Step::kMaxOutputs;
  module.attr("ENDLESS") = kEndless;
  module.def("check_architecture",
             [](const std::filesystem::path& config) { find_architecture(Config(config)); });
  module.def("gguf_metadata", gguf_metadata);
  const nb::class_<EngineOptions> options(module, "EngineOptions");
  module.def("engine_options", make_options, "quantize"_a.none(), "kv_dtype"_a.none(),
             "context"_a.none(), "cache_bytes"_a.none(), "ring"_a.none(), "keep"_a,
             "deterministic"_a, "lock"_a, "device"_a);
  nb::class_<Survey>(module, "Survey")
      .def("__init__",
           [](Survey* self, const std::filesystem::path& model, const EngineOptions& options) {
             unlocked([&] { new (self) Survey(Checkpoint::open(model), options, joined.get()); });
           })
      .def_ro("info", &Survey::info)
      .def_ro("footprint", &Survey::footprint);
  nb::class_<Runner>(module, "Engine")
      .def(
          "__init__",
          [](Runner* self, const std::filesystem::path& model, EngineOptions options,
             std::function<void(int64_t, int64_t)> progress) {
            options.progress = std::move(progress);
            unlocked([&] { new (self) Runner(Checkpoint::open(model), options, joined.get()); });
          },
          "model"_a, "options"_a, "progress"_a.none())
      .def_prop_ro("info", &Runner::info)
      .def_prop_ro("footprint", &Runner::footprint)
      .def("check", &Runner::check)
      .def("submit",
           [](Runner& self, const Generation& generation) { return self.submit(generation); })
      .def("load", [](Runner& self) { return self.scheduler().load(); })
      .def("cancel", [](Runner& self, int64_t id) { self.scheduler().cancel(id); })
      .def("speculate", [](Runner& self, bool wanted) { self.scheduler().speculates = wanted; })
      .def("step", step)
      .def("logits", logits)
      .def("follow", [](Runner& self) { unlocked([&] { self.follow(); }); })
      .def_prop_ro("broken", &Runner::broken)
      .def("open_tape", &Runner::open_tape)
      .def("close_tape", &Runner::close_tape)
      .def("feed", feed)
      .def("time_feed", time_feed);
}

}  // namespace foveal::python
