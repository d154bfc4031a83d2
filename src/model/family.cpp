#include "model/family.hpp"

#include <algorithm>

namespace foveal::engine {
namespace {

std::vector<Family>& families() {
  static std::vector<Family> all;
  return all;
}

template <class Names>
[[noreturn]] void refuse_architecture(const Config& config, const std::string& name, Names known) {
  std::ranges::sort(known);
  std::string list;
  for (const std::string_view each : known) list.append(list.empty() ? "" : ", ").append(each);
  config.refuse("the architecture '", name, "' is not supported; foveal runs ", list);
}

const Family& family_of(const Config& config, const std::string& type) {
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    for (const std::string_view name : family.model_types) {
      if (name == type || std::string(name) + "_text" == type) return family;
      known.push_back(name);
    }
  }
  refuse_architecture(config, type, known);
}

}  // namespace

RegisteredFamily::RegisteredFamily(Family family) { families().push_back(std::move(family)); }

const Family& find_family(const Config& config) {
  read_packing(config);
  family_of(config, config.text("model_type"));  // an unknown wrapper may use its model otherwise
  return family_of(config, config.text_model_type());
}

std::pair<const Family*, std::string_view> find_gguf_family(const Config& metadata) {
  const std::string architecture = metadata.text("general.architecture");
  std::vector<std::string_view> known;
  for (const Family& family : families()) {
    for (const auto& [name, type] : family.gguf_architectures) {
      if (name == architecture) return {&family, type};
      known.push_back(name);
    }
  }
  refuse_architecture(metadata, architecture, known);
}

Checkpoint in_transformers_terms(Checkpoint checkpoint) {
  if (!checkpoint.metadata) return checkpoint;
  const auto [family, type] = find_gguf_family(*checkpoint.metadata);
  GgufTranslator gguf(checkpoint, type);
  if (family->translate) family->translate(gguf);
  gguf.apply();
  return checkpoint;
}

}  // namespace foveal::engine
