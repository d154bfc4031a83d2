#include "engine/loading.hpp"

#include <set>

#include "backends/backends.hpp"
#include "core/path.hpp"
#include "engine/fingerprint.hpp"
#include "engine/memory.hpp"
#include "engine/options.hpp"
#include "engine/ranks.hpp"
#include "engine/sampler.hpp"
#include "load/adapter.hpp"
#include "model/family.hpp"

namespace foveal::engine {
namespace {

void warn(ModelSpec& model, const std::string& text) {
  model.warning += model.warning.empty() ? text : "; " + text;
}

ModelSpec read_model(const Checkpoint& checkpoint, const EngineOptions& options) {
  const auto build = [&](bool wants_draft_head) {
    Loader loader = loader_of(checkpoint, options.quantize);
    loader.wants_draft_head = wants_draft_head;
    ModelSpec model = find_family(checkpoint.config).build(checkpoint.config, loader);
    if (options.quantize != Quantization::kNone && !loader.has_quantized() &&
        !is_plain(model.weight_format)) {
      warn(model, "quantize did nothing, since the weights are already quantized");
    }
    return model;
  };
  const DraftKind draft = draft_kind(options);
  if (draft == DraftKind::kMtp) {
    ModelSpec model = build(true);
    require(model.draft_head.has_value(), "draft is mtp, but ", checkpoint.source,
            " has no head for multi-token prediction that foveal runs");
    return model;
  }
  if (draft != DraftKind::kAuto) return build(false);
  try {
    return build(true);
  } catch (const Error& error) {
    ModelSpec model = build(false);  // which throws again, unless the head alone is at fault
    warn(model, std::string(error.what()) + "; so the model's own head will not draft");
    return model;
  }
}

std::optional<Checkpoint> open_assistant(const EngineOptions& options) {
  const auto config = from_utf8(options.draft) / "config.json";
  std::error_code ignored;
  if (draft_kind(options) != DraftKind::kModel || !exists(config, ignored) ||
      !is_assistant(Config(config))) {
    return std::nullopt;
  }
  return Checkpoint::open(from_utf8(options.draft));
}

ModelSpec read_models(const Checkpoint& checkpoint, const std::optional<Checkpoint>& assistant,
                      const EngineOptions& options, Cluster* cluster) {
  check_options(options);
  const bool alone = cluster == nullptr || cluster->rank().count == 1;
  require(options.cache_dir.empty() || alone, "cache_dir does not work on several ranks");
  ModelSpec model = read_model(checkpoint, options);
  if (assistant) {
    require(alone, "an assistant cannot draft for a model on several ranks");
    Loader loader = loader_of(*assistant, options.quantize);
    add_assistant(model, assistant->config, loader);
  }
  return model;
}

DType usual_kv_dtype(const ModelSpec& model) {
  if (model.head.value_or(model.embedding).parts[0].format == Format::kFloat32) {
    return DType::kFloat32;
  }
  return model.weight_format == Format::kFloat16 ? DType::kFloat16 : DType::kBfloat16;
}

Placement placement_on(ModelBackend& backend, const ModelSpec& model, const EngineOptions& options,
                       Cluster* cluster, const Offload& offload = {}) {
  const int64_t context = options.ring.value_or(options.context.value_or(model.context));
  require(context <= model.context, options.ring ? "ring is " : "context is ", context,
          ", but the model has only ", model.context, " positions");
  return {.backend = backend,
          .cluster = cluster,
          .kv_dtype = options.kv_dtype.value_or(usual_kv_dtype(model)),
          .ring = options.ring ? Ring{*options.ring, options.keep} : Ring{},
          .context = context,
          .deterministic = options.deterministic,
          .residence = options.lock ? Residence::kLocked : Residence::kCopied,
          .offload = offload};
}

std::vector<int64_t> read_end_tokens(const Checkpoint& checkpoint) {
  std::set<int64_t> all;
  for (const Config& config :
       {checkpoint.config, checkpoint.config.of_text_model(), checkpoint.generation}) {
    for (const int64_t token : config.integers("eos_token_id")) all.insert(token);
  }
  return {all.begin(), all.end()};
}

Sampling read_sampling(const Config& settings) {
  const Sampling sampling{
      .repetition_penalty = settings.number("repetition_penalty", 1),
      .temperature = settings.flag("do_sample", false) ? settings.number("temperature", 1) : 0,
      .top_k = std::max<int64_t>(settings.integer("top_k", -1, INT32_MAX, 0), 0),
      .top_p = settings.number("top_p", 1),
      .min_p = settings.number("min_p", 0)};
  try {
    check_sampling(sampling);
  } catch (const Error& error) {
    settings.refuse(error.what());
  }
  return sampling;
}

MemoryPlan memory_for(const Checkpoint& checkpoint, const EngineOptions& options,
                      const DryRun& dry) {
  Cluster* cluster = dry.placement.cluster;
  if (cluster) check_agreement(*cluster, checkpoint, options, dry.footprint);
  Capacity capacity = dry.cpu->capacity();
  if (dry.division.gpu_layers > 0) {
    const Capacity device = capacity_within(*dry.gpu, options);
    return dry.division.offload.host
               ? plan_memory(dry.footprint, options, dry.info.context, device, capacity)
               : plan_memory(dry.footprint, options, dry.info.context, device);
  }
  if (cluster) capacity.free_bytes /= cluster->ranks_here();
  MemoryPlan plan = plan_memory(dry.footprint, options, dry.info.context, capacity);
  if (cluster) settle_memory(*cluster, plan);
  return plan;
}

}  // namespace

Loader loader_of(const Checkpoint& checkpoint, Quantization quantize) {
  std::optional<Format> format;
  if (quantize == Quantization::kQ8_0) format = Format::kQ8_0;
  if (quantize == Quantization::kQ4_K) format = Format::kQ4_K;
  if (quantize == Quantization::kInt8) format = Format::kInt8;
  return {checkpoint, format};
}

Checkpoint open_model(const std::filesystem::path& path, std::string_view lora) {
  Checkpoint checkpoint = Checkpoint::open(path);
  const std::filesystem::path adapter = from_utf8(lora);
  std::error_code ignored;
  const bool is_peft = is_directory(adapter, ignored);
  if (!adapter.empty() && !is_peft) add_gguf_adapter(checkpoint, adapter);
  checkpoint = in_transformers_terms(std::move(checkpoint));
  if (is_peft) add_peft_adapter(checkpoint, adapter);
  return checkpoint;
}

DryRun::DryRun(const Checkpoint& checkpoint, const EngineOptions& options, Cluster* cluster)
    : gpu(uses_gpu(options) ? make_backend(options, cluster) : nullptr),
      cpu(cpu::make_model_backend()),
      assistant(open_assistant(options)),
      model(read_models(checkpoint, assistant, options, cluster)),
      division(divide_model(model, options,
                            placement_on(gpu ? *gpu : *cpu, model, options, cluster),
                            gpu ? cpu.get() : nullptr)),
      placement(placement_on(division.gpu_layers > 0 ? *gpu : *cpu, model, options, cluster,
                             division.offload)) {
  if (gpu && division.gpu_layers == 0) {
    warn(model, options.gpu_layers
                    ? "the last layers share what they store, and are more than gpu_layers; so the "
                      "model runs on the CPU"
                    : "not even the last layers fit on the GPU, so the model runs on the CPU");
  }
  footprint = Executor::dry_run(model, placement);
  const int64_t longest = options.ring ? kEndless : model.context;
  info = {.architecture = checkpoint.config.text("model_type"),
          .parameters = model.parameters,
          .vocabulary = model.vocabulary(),
          .context = std::min(options.context.value_or(longest), kEndless),
          .weight_format = std::string(traits_of(model.weight_format).name),
          .kv_dtype = placement.kv_dtype,
          .device = placement.backend.name(),
          .sampling = read_sampling(checkpoint.generation),
          .end_tokens = read_end_tokens(checkpoint),
          .suppressed_tokens = checkpoint.generation.integers("suppress_tokens"),
          .warning = model.warning,
          .layers = division.layers,
          .gpu_layers = division.gpu_layers,
          .cpu_experts = division.cpu_experts};
  std::erase_if(info.suppressed_tokens,
                [&](int64_t token) { return token < 0 || token >= info.vocabulary; });
}

EngineOptions DryRun::beside(EngineOptions options) const {
  const bool whole = division.gpu_layers > 0 && division.offload.host == nullptr;
  options.gpu_layers = whole ? std::nullopt : std::optional<int64_t>(0);
  return options;
}

LoadedModel::LoadedModel(Checkpoint checkpoint, const EngineOptions& options, Cluster* cluster)
    : DryRun(checkpoint, options, cluster),
      memory(memory_for(checkpoint, options, *this)),
      executor(model, placement, memory, [&](std::span<const std::byte> copied, int64_t done) {
        checkpoint.release(copied);
        const int64_t all = footprint.weight_bytes;
        if (options.progress) options.progress(std::min(done, all), all);
      }) {
  assistant.reset();
  if (!options.cache_dir.empty()) digest = digest_of(checkpoint);
  footprint = executor.footprint();
  info.context = memory.context;
  info.experts_mapped = memory.experts_mapped;
  if (memory.experts_mapped || model.reads_files) files = std::move(checkpoint.files);
}

}  // namespace foveal::engine
