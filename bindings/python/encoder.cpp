#include "foveal/encoder.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/loading.hpp"
#include "model/readout.hpp"
#include "python/module.hpp"
#include "python/unlocked.hpp"
#include "python/view.hpp"

namespace foveal::python {

using namespace nb::literals;

void bind_encoder(nb::module_& module) {
  nb::enum_<engine::Purpose>(module, "Purpose")
      .value("GENERATE", engine::Purpose::kGenerate)
      .value("EMBED", engine::Purpose::kEmbed)
      .value("RERANK", engine::Purpose::kRerank);
  module.def("purpose_of", [](const std::filesystem::path& model) {
    return unlocked([&] { return engine::purpose_of(engine::open_model(model)); });
  });
  nb::class_<EncoderInfo>(module, "EncoderInfo")
      .def_ro("architecture", &EncoderInfo::architecture)
      .def_ro("parameters", &EncoderInfo::parameters)
      .def_ro("vocabulary", &EncoderInfo::vocabulary)
      .def_ro("context", &EncoderInfo::context)
      .def_ro("size", &EncoderInfo::size)
      .def_ro("normalizes", &EncoderInfo::normalizes)
      .def_ro("bytes", &EncoderInfo::bytes)
      .def_ro("weight_format", &EncoderInfo::weight_format)
      .def_ro("device", &EncoderInfo::device)
      .def_ro("warning", &EncoderInfo::warning);
  nb::class_<EncoderText>(module, "EncoderText")
      .def(nb::init<std::vector<int64_t>, int64_t, int64_t>(), "tokens"_a, "second_tokens"_a = 0,
           "prompt_tokens"_a = 0)
      .def("__len__", [](const EncoderText& self) { return self.tokens.size(); });
  nb::class_<Encoder>(module, "Encoder")
      .def(
          "__init__",
          [](Encoder* self, const std::filesystem::path& model, const EngineOptions& shared,
             bool classify, std::optional<std::pair<int64_t, int64_t>> yes_and_no, bool exact,
             std::optional<int64_t> context) {
            const EncoderOptions options{classify, yes_and_no, shared.quantize,
                                         exact,    context,    shared.device};
            unlocked([&] { new (self) Encoder(model, options); });
          },
          "model"_a, "options"_a, "classify"_a, "yes_and_no"_a.none(), "exact"_a,
          "context"_a.none())
      .def_prop_ro("info", &Encoder::info, nb::rv_policy::copy)
      .def("encode", [](Encoder& self, const std::vector<EncoderText>& texts) {
        return to_array(unlocked([&] { return self.encode(texts); }));
      });
}

}  // namespace foveal::python
