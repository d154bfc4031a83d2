// Each family of models is one file in families/, which ends by registering itself.
#pragma once

#include "load/gguf_translator.hpp"
#include "load/loader.hpp"
#include "model/spec.hpp"

namespace foveal::engine {

struct Family {
  std::vector<std::string_view> model_types;  // as config.json has them, without "_text"
  ModelSpec (*build)(const Config& config, Loader& loader);
  Renames gguf_architectures;  // to their model types
  /// Adds the settings and names of tensors that are the family's own.
  void (*translate)(GgufTranslator& gguf) = nullptr;
  bool only_encodes = false;
};

struct RegisteredFamily {
  explicit RegisteredFamily(Family family);
};

/// The one that its text model's type names. Refuses a kind of quantization that it cannot read.
const Family& find_family(const Config& config);
/// The one that a GGUF file's architecture names, and the model_type that stands for.
std::pair<const Family*, std::string_view> find_gguf_family(const Config& metadata);

/// Whether it is the config of a DraftHead in a checkpoint of its own.
bool is_assistant(const Config& config);
void add_assistant(ModelSpec& model, const Config& config, Loader& loader);

/// A GGUF file is given the config and the names that transformers would have saved.
Checkpoint in_transformers_terms(Checkpoint checkpoint);

}  // namespace foveal::engine
