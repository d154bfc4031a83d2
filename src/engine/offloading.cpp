#include "engine/offloading.hpp"

#include "runtime/executor.hpp"

namespace foveal::engine {
namespace {

constexpr int64_t kLeastUsualContext = 4096;  // that the weights on a GPU leave room for

/// The first block of each layer, and then the end.
std::vector<int64_t> layer_starts(const ModelSpec& model) {
  std::vector<int64_t> starts;
  for (int64_t index = 0; index < std::ssize(model.blocks); ++index) {
    if (model.blocks[index]->ties().begins_layer) starts.push_back(starts.empty() ? 0 : index);
  }
  starts.push_back(std::ssize(model.blocks));
  return starts;
}

/// Only the residual crosses, so no block from here on may read what an earlier one has stored.
bool can_cut_at(const ModelSpec& model, int64_t cut) {
  const std::span all(model.blocks);
  const auto reads_across = [&](const auto& block) {
    return std::ranges::count(all.first(cut), block->ties().cache_owner,
                              [](const auto& each) { return each.get(); }) > 0;
  };
  return !all[cut]->ties().reads_previous && std::ranges::none_of(all.subspan(cut), reads_across) &&
         !(model.draft_head && std::ranges::any_of(model.draft_head->blocks, reads_across));
}

int64_t device_bytes_wanted(const Footprint& all, const EngineOptions& options, int64_t context) {
  const Footprint own = all.on_device();
  if (!options.context && !options.ring) context = std::min(context, kLeastUsualContext);
  double cache = static_cast<double>(own.cache_bytes(context));
  if (options.cache_bytes) {
    cache *=
        static_cast<double>(*options.cache_bytes) / static_cast<double>(all.cache_bytes(context));
  } else if (!options.context && !options.ring) {
    cache *= 4.0 / 3;  // since the cache gets three quarters of what is left
  }
  return own.weight_bytes + own.working_bytes() + static_cast<int64_t>(std::min(cache, 1e18));
}

}  // namespace

Capacity capacity_within(const ModelBackend& gpu, const EngineOptions& options) {
  Capacity capacity = gpu.capacity();
  capacity.free_bytes = std::min(capacity.free_bytes, options.gpu_bytes.value_or(INT64_MAX));
  return capacity;
}

Division divide_model(const ModelSpec& model, const EngineOptions& options, Placement placement,
                      ModelBackend* host) {
  const std::vector<int64_t> starts = layer_starts(model);
  const int64_t layers = std::ssize(starts) - 1;
  if (host == nullptr) return {layers};
  const bool has_experts = Executor::dry_run(model, placement).expert_bytes > 0;
  const auto division_of = [&](int64_t gpu_layers, int64_t cpu_experts) {
    const auto count = [&](int64_t given) { return given < 0 ? layers : std::min(given, layers); };
    int64_t first = layers - count(gpu_layers);
    while (first > 0 && first < layers && !can_cut_at(model, starts[first])) ++first;
    if (first == layers) return Division{layers};
    const int64_t experts = has_experts ? std::max(count(cpu_experts), first) : 0;
    return Division{layers,
                    layers - first,
                    experts,
                    {first + experts > 0 ? host : nullptr, starts[first],
                     experts == layers ? INT64_MAX : starts[experts]}};
  };

  // Each leaves less on the GPU than the one before. A token reads few of the experts, so they
  // lose least by leaving.
  std::vector<Division> choices;
  for (int64_t experts = 0; has_experts && !options.cpu_experts && experts < layers; ++experts) {
    choices.push_back(division_of(options.gpu_layers.value_or(layers), experts));
  }
  for (int64_t kept = layers; kept >= (options.gpu_layers ? layers : 0); --kept) {
    choices.push_back(
        division_of(options.gpu_layers.value_or(kept), options.cpu_experts.value_or(layers)));
  }
  const int64_t free_bytes = capacity_within(placement.backend, options).free_bytes;
  const auto overflows = [&](const Division& division) {
    if (division.gpu_layers == 0) return false;
    placement.offload = division.offload;
    return device_bytes_wanted(Executor::dry_run(model, placement), options, placement.context) >
           free_bytes;
  };
  if (choices.size() == 1 || !overflows(choices[0])) return choices[0];
  return *std::partition_point(choices.begin() + 1, choices.end() - 1, overflows);
}

}  // namespace foveal::engine
