#include "engine/fingerprint.hpp"

#include <numeric>
#include <set>

#include "core/path.hpp"
#include "core/xxh64.hpp"
#include "engine/options.hpp"
#include "foveal/runtime.hpp"

namespace foveal::engine {
namespace {

constexpr size_t kSamples = 4, kSampleBytes = 1024;
constexpr int64_t kProbeTokens = 4;

uint64_t probe(LoadedModel& model, uint64_t digest) {
  const std::vector<Footprint::Pool>& pools = model.footprint.pools;
  for (size_t pool = 0; pool < pools.size(); ++pool)
    model.executor.import_page(pool, 0, std::vector<float>(pools[pool].page_bytes / 4));
  const std::vector<PageList> pages(pools.size(), {{0}});
  std::vector<int64_t> ids(std::min({kProbeTokens, model.info.context, model.info.vocabulary}));
  std::iota(ids.begin(), ids.end(), 0);
  Batch batch;
  batch.add(ids, 0, pages, 1);
  batch.previous.resize(model.model.width());
  digest = xxh64_of(model.executor.run(batch).logits, digest);
  for (size_t pool = 0; pool < pools.size(); ++pool)
    digest = xxh64_of(model.executor.export_page(pool, 0), digest);
  return digest;
}

}  // namespace

uint64_t digest_of(const Checkpoint& checkpoint) {
  uint64_t digest = xxh64_of(checkpoint.config.dump());
  std::set<std::string> files;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    files.insert(tensor.source.substr(0, tensor.source.rfind(": ")));
    digest = xxh64_of(name + tensor.type + std::to_string(tensor.factor), digest);
    for (size_t sample = 0; sample < kSamples; ++sample) {
      const auto rest = tensor.bytes.subspan(tensor.bytes.size() / kSamples * sample);
      digest = xxh64(rest.first(std::min(rest.size(), kSampleBytes)), digest);
    }
  }
  for (const std::string& file : files) {
    std::error_code ignored;
    const auto written =
        std::filesystem::last_write_time(from_utf8(file), ignored).time_since_epoch();
    digest = xxh64_of(std::to_string(static_cast<int64_t>(written.count())), digest);
  }
  return digest;
}

uint64_t fingerprint_of(LoadedModel& model, const EngineOptions& options) {
  uint64_t digest = model.digest;
  for (const auto& [name, text] : common_options(options)) digest = xxh64_of(text, digest);
  for (const std::string_view text :
       {version(), instruction_set(), std::string_view(model.info.device)}) {
    digest = xxh64_of(text, digest);
  }
  return probe(model, digest);
}

}  // namespace foveal::engine
