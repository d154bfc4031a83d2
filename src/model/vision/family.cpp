#include "model/vision/family.hpp"

#include <algorithm>

#include "core/path.hpp"
#include "load/mmproj.hpp"

namespace foveal::engine {
namespace {

std::vector<VisionFamily>& vision_families() {
  static std::vector<VisionFamily> all;
  return all;
}

Checkpoint open_tower(const std::filesystem::path& path) {
  Checkpoint checkpoint = Checkpoint::open(path);
  if (checkpoint.metadata) {
    Renames types;
    for (const VisionFamily& family : vision_families()) {
      types.insert(types.end(), family.projector_types.begin(), family.projector_types.end());
    }
    translate_mmproj(checkpoint, types);
  } else {
    std::erase_if(checkpoint.tensors, [](const auto& item) { return !is_of_vision(item.first); });
  }
  if (checkpoint.tensors.empty()) checkpoint.config.refuse("the model has no vision tower");
  return checkpoint;
}

/// transformers 5 saves it within processor_config.json.
Config read_processor(const Checkpoint& checkpoint) {
  if (checkpoint.metadata) return checkpoint.config.object("image_processor");
  const std::filesystem::path folder = from_utf8(checkpoint.source);
  std::error_code ignored;
  if (exists(folder / "processor_config.json", ignored)) {
    const Config whole(folder / "processor_config.json");
    if (whole.has("image_processor")) return whole.object("image_processor");
  }
  return Config(folder / "preprocessor_config.json");
}

const VisionFamily& vision_family_of(const Config& config) {
  const std::string type = config.text("model_type");
  for (const VisionFamily& family : vision_families()) {
    if (std::ranges::count(family.model_types, type) > 0) return family;
  }
  config.refuse("foveal runs no vision tower of the architecture '", type, "'");
}

}  // namespace

RegisteredVisionFamily::RegisteredVisionFamily(VisionFamily family) {
  vision_families().push_back(std::move(family));
}

VisionModel::VisionModel(const std::filesystem::path& path, std::optional<Format> quantize)
    : checkpoint(open_tower(path)),
      processor(read_processor(checkpoint)),
      loader(checkpoint, quantize) {
  loader.wants_vision_tower = true;
  loader.rename({{"^model.", ""}});
  if (loader.is_gguf()) loader.rename(kMmprojNames);
  spec = vision_family_of(checkpoint.config).build(checkpoint.config, loader);
  spec.weight_format = loader.commonest_format();
  // Gemma 4 centres its pixels by itself, and its processor leaves them.
  if (checkpoint.config.text("model_type").starts_with("gemma4") || !processor.has("image_mean")) {
    return;
  }
  std::ranges::copy(processor.positives("image_mean", 3), spec.mean.begin());
  std::ranges::copy(processor.positives("image_std", 3), spec.deviation.begin());
}

}  // namespace foveal::engine
