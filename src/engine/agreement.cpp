#include "engine/ranks.hpp"

#include "engine/options.hpp"
#include "foveal/runtime.hpp"

namespace foveal::engine {
namespace {

std::string layout_of(const StoredTensors& tensors) {
  std::ostringstream text;
  for (const auto& [name, tensor] : tensors) text << name << tensor.type << Shape{tensor.shape};
  return text.str();
}

/// Reading all would cost more than loading a share. This much tells one training from another.
std::string sample_of(const Checkpoint& checkpoint) {
  constexpr size_t kTensors = 256;
  constexpr size_t kBytes = 256;
  const size_t step = checkpoint.tensors.size() / kTensors | 1;
  std::string sample;
  for (size_t index = 0; const auto& [name, tensor] : checkpoint.tensors) {
    if (index++ % step != 0) continue;
    const auto some = tensor.bytes.first(std::min(tensor.bytes.size(), kBytes));
    sample.append(reinterpret_cast<const char*>(some.data()), some.size());
    checkpoint.release(some);
  }
  return sample;
}

}  // namespace

void check_agreement(Cluster& cluster, const Checkpoint& checkpoint, const EngineOptions& options,
                     const Footprint& footprint) {
  std::vector<std::pair<std::string_view, std::string>> facts{
      {"the version of foveal", std::string(version())},
      {"the model's config", checkpoint.config.dump()},
      {"the names, types or shapes of the model's tensors", layout_of(checkpoint.tensors)},
      {"the values of the model's weights", sample_of(checkpoint)},
      {"whether to draft with the model's own head",
       std::to_string(footprint.draft_head_bytes > 0)},
      // Each rank routes for itself, and other rounding could choose other experts.
      {"the instruction set, which FOVEAL_ISA can lower",
       std::string(footprint.expert_bytes > 0 ? instruction_set() : "")}};
  std::ranges::copy(common_options(options), std::back_inserter(facts));
  std::vector<int64_t> own(facts.size());
  const auto hash = [](const auto& fact) { return std::hash<std::string>()(fact.second); };
  std::ranges::transform(facts, own.begin(), hash);
  std::vector<int64_t> first = own;
  cluster.broadcast(first);
  const auto differing = std::ranges::mismatch(own, first).in1;
  if (differing == own.end()) return;
  fail(ErrorCode::kInvalidArgument, "this rank and rank 0 disagree on ",
       facts[differing - own.begin()].first);
}

void settle_memory(Cluster& cluster, MemoryPlan& plan) {
  plan.pages.push_back(plan.context);
  cluster.take_least(plan.pages);
  plan.context = plan.pages.back();
  plan.pages.pop_back();
}

}  // namespace foveal::engine
