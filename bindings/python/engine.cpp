#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/os/machine.hpp"
#include "engine/loading.hpp"
#include "engine/memory.hpp"
#include "engine/options.hpp"
#include "engine/ranks.hpp"
#include "model/family.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"
#include "runtime/image.hpp"

namespace foveal::python {
namespace {

using namespace nb::literals;
using engine::DryRun;
using Inboxes = nb::typed<nb::dict, int64_t, nb::typed<nb::list, Progress>>;

void constrain(Generation& generation, std::function<nb::bytes(std::optional<int64_t>)> allowed) {
  generation.allowed_tokens = [allowed = std::move(allowed)](std::optional<int64_t> last) {
    const nb::gil_scoped_acquire lock;
    const nb::bytes bits = allowed(last);
    const auto* first = static_cast<const uint8_t*>(bits.data());
    return std::vector(first, first + bits.size());
  };
}

/// Python's handle. The engine's copies hold no Python object, so it can drop them with no GIL.
struct SharedImage {
  SharedImage(int64_t width, int64_t height, const nb::bytes& pixels, const std::string& digest) {
    const auto* first = static_cast<const uint8_t*>(pixels.data());
    image = std::make_shared<Image>(Image{width, height, {first, first + pixels.size()}, digest});
  }

  std::shared_ptr<const Image> image;
};

void bind_engine_structs(nb::module_& module) {
  nb::class_<SharedImage>(module, "Image")
      .def(nb::init<int64_t, int64_t, const nb::bytes&, const std::string&>(), "width"_a,
           "height"_a, "pixels"_a, "digest"_a);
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
      .def_rw("logits_from", &Generation::logits_from)
      .def_rw("forced_tokens", &Generation::forced_tokens)
      .def("constrain", constrain)
      .def("add_image", [](Generation& self, int64_t first_token, const SharedImage& given) {
        self.images[first_token] = given.image;
      });
  nb::class_<Score>(module, "Score")
      .def_ro("logprob", &Score::logprob)
      .def_ro("likeliest", &Score::likeliest);
  nb::class_<EngineLoad>(module, "Load")
      .def_ro("running", &EngineLoad::running)
      .def_ro("waiting", &EngineLoad::waiting)
      .def_ro("pages", &EngineLoad::pages)
      .def_ro("used_pages", &EngineLoad::used_pages)
      .def_ro("evictable_pages", &EngineLoad::evictable_pages)
      .def_ro("encoded_images", &EngineLoad::encoded_images);
  nb::class_<Progress>(module, "Progress")
      .def_ro("cached", &Progress::cached)
      .def_prop_ro("scores", [](const Progress& self) { return self.scores; })
      .def("take_logits", [](Progress& self) { return to_array(std::move(self.logits)); })
      .def_ro("draft_tokens", &Progress::draft_tokens)
      .def_ro("accepted_draft_tokens", &Progress::accepted_draft_tokens)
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
      .def_ro("layers", &ModelInfo::layers)
      .def_ro("gpu_layers", &ModelInfo::gpu_layers)
      .def_ro("cpu_experts", &ModelInfo::cpu_experts)
      .def_ro("experts_mapped", &ModelInfo::experts_mapped)
      .def_ro("sampling", &ModelInfo::sampling)
      .def_ro("end_tokens", &ModelInfo::end_tokens)
      .def_ro("warning", &ModelInfo::warning);
  nb::class_<Footprint>(module, "Footprint")
      .def_ro("weight_bytes", &Footprint::weight_bytes)
      .def_ro("expert_bytes", &Footprint::expert_bytes)
      .def_prop_ro("working_bytes", &Footprint::working_bytes)
      .def_ro("layer_operations", &Footprint::layer_operations)
      .def_ro("tail_operations", &Footprint::tail_operations)
      .def("on_device", &Footprint::on_device)
      .def("weight_bytes_read", &Footprint::weight_bytes_read)
      .def("cache_bytes_read", &Footprint::cache_bytes_read)
      .def("cache_bytes", &Footprint::cache_bytes)
      .def("attention_operations", &Footprint::attention_operations);
  nb::class_<TaskTimes>(module, "TaskTimes")
      .def_ro("elapsed", &TaskTimes::elapsed)
      .def_ro("work", &TaskTimes::work)
      .def_ro("largest", &TaskTimes::largest)
      .def_ro("projected", &TaskTimes::projected);
  nb::class_<OpRecord>(module, "OpRecord")
      .def_ro("name", &OpRecord::name)
      .def_prop_ro("dtype", [](const OpRecord& self) { return name_of(self.dtype); })
      .def_ro("operations", &OpRecord::operations)
      .def_ro("bytes", &OpRecord::bytes)
      .def_ro("seconds", &OpRecord::seconds)
      .def_ro("tasks", &OpRecord::tasks);
}

EngineOptions make_options(const std::map<std::string, std::string>& texts) {
  EngineOptions options;
  for (const auto& [name, text] : texts) engine::set_option(options, name, text);
  return options;
}

/// Delivers here, since a Ctrl-C on the way back to Python would lose other callers' tokens.
void step(Engine& engine, const Inboxes& inboxes) {
  for (Progress& progress : unlocked([&] { return engine.step(); })) {
    const nb::int_ id(progress.id);
    if (inboxes.contains(id)) nb::borrow<nb::list>(inboxes[id]).append(std::move(progress));
  }
}

std::string gguf_metadata(const std::filesystem::path& path) {
  const Checkpoint checkpoint = engine::open_model(path);
  return checkpoint.metadata ? checkpoint.metadata->dump() : "{}";
}

/// The same from the first bytes of a file, or nothing if its header needs more.
std::optional<std::string> gguf_header(const nb::bytes& start, const std::string& source) {
  const std::optional<Config> metadata =
      read_gguf_header({static_cast<const std::byte*>(start.data()), start.size()}, source);
  if (!metadata) return std::nullopt;
  if (metadata->integer("split.no", 0, INT32_MAX, 0) == 0) engine::find_gguf_family(*metadata);
  return metadata->dump();
}

/// Once a process has joined one, its engine is a rank's.
std::unique_ptr<Cluster> joined;

void bind_cluster(nb::module_& module) {
  nb::class_<Cluster>(module, "Cluster")
      .def_prop_ro("rank", [](const Cluster& self) { return self.rank().index; })
      .def_prop_ro("ranks", [](const Cluster& self) { return self.rank().count; })
      .def_prop_ro("ranks_here", &Cluster::ranks_here)
      .def("follow",
           [](Cluster& self, const std::filesystem::path& path, const EngineOptions& options) {
             const Unlocked guard;
             engine::LoadedModel model(engine::open_model(path, options.lora), options, &self);
             engine::Relay(self).follow(model.executor);
           })
      .def("dismiss", &engine::Relay::dismiss)
      .def("leave", &Cluster::leave);
  module.def(
      "join_cluster", [] { return (joined = engine::join_cluster()).get(); },
      nb::rv_policy::reference);
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_engine_structs(module);
  module.attr("MAX_STEP_SEQUENCES") = engine::Batch::kMaxOutputs;
  module.attr("PAGE_SIZE") = kPageSize;
  module.attr("ENDLESS") = engine::kEndless;
  module.def("check_architecture", [](const std::filesystem::path& config) {
    const Config read(config);
    if (!engine::is_assistant(read)) engine::find_family(read);
  });
  module.def("available_memory", [] { return os::available_memory(); });
  module.def("gguf_metadata", gguf_metadata);
  module.def("gguf_header", gguf_header);
  nb::class_<EngineOptions>(module, "EngineOptions")
      .def(nb::init<const EngineOptions&>())
      .def_rw("mmproj", &EngineOptions::mmproj)
      .def_prop_ro("draft_model", [](const EngineOptions& self) {
        return engine::draft_kind(self) == engine::DraftKind::kModel ? self.draft : "";
      });
  module.def("engine_options", make_options);
  bind_cluster(module);
  nb::class_<DryRun>(module, "DryRun")
      .def("__init__",
           [](DryRun* self, const std::filesystem::path& model, const EngineOptions& options) {
             unlocked([&] {
               new (self) DryRun(engine::open_model(model, options.lora), options, joined.get());
             });
           })
      .def_ro("info", &DryRun::info)
      .def_ro("footprint", &DryRun::footprint);
  nb::class_<Engine>(module, "Engine")
      .def(
          "__init__",
          [](Engine* self, const std::filesystem::path& model, EngineOptions options,
             std::function<void(int64_t, int64_t)> progress) {
            options.progress = std::move(progress);
            unlocked([&] { new (self) Engine(model, options, joined.get()); });
          },
          "model"_a, "options"_a, "progress"_a.none())
      // Copies, which do not keep the weights in memory.
      .def_prop_ro("info", &Engine::info, nb::rv_policy::copy)
      .def_prop_ro("footprint", &Engine::footprint, nb::rv_policy::copy)
      .def("image_settings",
           [](const Engine& self) { return unlocked([&] { return self.image_settings(); }); })
      .def("check", &Engine::check)
      .def("submit", &Engine::submit)
      .def("load", &Engine::load)
      .def("cancel", &Engine::cancel)
      .def("step", step)
      .def("profile", &Engine::profile, nb::arg("onward"), nb::arg("time_tasks") = false)
      .def("logits", [](Engine& self, const std::vector<int64_t>& tokens) {
        return to_array(unlocked([&] { return self.logits(tokens); }));
      });
}

}  // namespace foveal::python
