#include "engine/drafting.hpp"

#include <cstdlib>

#include "core/path.hpp"
#include "engine/drafters/ngram.hpp"
#include "engine/options.hpp"

namespace foveal::engine {
namespace {

/// Its precision changes no reply, so it is always quantized.
std::unique_ptr<LoadedModel> load_draft_model(const EngineOptions& options,
                                              const LoadedModel& target) {
  constexpr int64_t kMostPadding = 512;
  constexpr int64_t kMostCacheBytes = int64_t{4} << 30;
  Checkpoint checkpoint = open_model(from_utf8(options.draft));
  const int64_t size =
      checkpoint.config.of_text_model().integer("vocab_size", 1, INT32_MAX, target.info.vocabulary);
  require(std::abs(size - target.info.vocabulary) <= kMostPadding, "the draft model ",
          options.draft, " has another vocabulary: ", size, " tokens, where the model has ",
          target.info.vocabulary);

  EngineOptions own = target.beside(
      {.quantize = options.quantize == Quantization::kQ4_K ? options.quantize : Quantization::kQ8_0,
       .lock = options.lock,
       .device = options.device,
       .draft = "none"});
  if (options.ring && *options.ring <= read_context(checkpoint.config.of_text_model())) {
    own.ring = options.ring;
    own.keep = options.keep;
  }
  const DryRun dry(checkpoint, own);
  const Footprint& footprint = dry.footprint;
  const int64_t spare = std::min(dry.placement.backend.capacity().free_bytes / 8, kMostCacheBytes);
  own.cache_bytes = std::max(footprint.cache_bytes(own.ring.value_or(4 * kPageSize)),
                             std::min(spare, options.cache_bytes.value_or(INT64_MAX) / 2));
  return std::make_unique<LoadedModel>(std::move(checkpoint), own);
}

}  // namespace

Speculator make_speculator(const EngineOptions& options, const LoadedModel& model,
                           KvCacheManager& kv_cache, NeuralDrafter::Run run) {
  const DraftKind kind = draft_kind(options);
  std::unique_ptr<Drafter> ngrams, neural;
  if (kind != DraftKind::kNone && kind != DraftKind::kMtp)
    ngrams = std::make_unique<NgramDrafter>();
  if (model.model.draft_head) {
    neural = std::make_unique<HeadDrafter>(model, kv_cache, std::move(run));
  } else if (kind == DraftKind::kModel) {
    neural = std::make_unique<ModelDrafter>(load_draft_model(options, model), model);
  }
  const char* depth = std::getenv("FOVEAL_DRAFT_DEPTH");
  return {kv_cache, model.footprint, std::move(ngrams), std::move(neural),
          depth == nullptr ? 0 : std::max(std::strtol(depth, nullptr, 10), 0L)};
}

}  // namespace foveal::engine
