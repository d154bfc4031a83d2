#include "engine/image_encoder.hpp"

#include <nlohmann/json.hpp>

#include "core/interrupt.hpp"
#include "core/path.hpp"
#include "core/xxh64.hpp"
#include "engine/fingerprint.hpp"
#include "model/vision/family.hpp"
#include "runtime/vision_executor.hpp"

namespace foveal::engine {
namespace {

constexpr int64_t kMostRecentBytes = int64_t{256} << 20;
constexpr size_t kMostRecentImages = 1024;

/// Nothing, for a GGUF file with no mmproj.
std::filesystem::path tower_path(const std::filesystem::path& model, const EngineOptions& options) {
  std::error_code ignored;
  if (!options.mmproj.empty()) return absolute(from_utf8(options.mmproj), ignored);
  return is_directory(model, ignored) ? absolute(model, ignored) : "";
}

/// A tower is bound by arithmetic, so fewer bits than 8 would gain it no speed.
std::optional<Format> tower_format(Quantization quantize) {
  if (quantize == Quantization::kNone) return std::nullopt;
  return quantize == Quantization::kInt8 ? Format::kInt8 : Format::kQ8_0;
}

Placement tower_placement(ModelBackend& backend, const VisionSpec& spec, bool lock) {
  const bool exact = spec.weight_format == Format::kFloat32;
  return {.backend = backend,
          .kv_dtype = exact ? DType::kFloat32 : DType::kBfloat16,
          .deterministic = true,
          .residence = lock ? Residence::kLocked : Residence::kCopied,
          .allows_int16 = !exact};
}

}  // namespace

struct ImageEncoder::Tower {
  Tower(const std::filesystem::path& path, const EngineOptions& options)
      : files(std::make_unique<VisionModel>(path, tower_format(options.quantize))),
        spec(std::move(files->spec)),
        backend(make_backend(options, nullptr)),
        executor(spec, tower_placement(*backend, spec, options.lock),
                 [this](std::span<const std::byte> copied, int64_t) {
                   files->checkpoint.release(copied);
                 }),
        settings(nlohmann::json{{"model_type", files->checkpoint.config.text("model_type")},
                                {"image_processor", nlohmann::json::parse(files->processor.dump())},
                                {"token_size", spec.token_size()},
                                {"image_size", spec.image_size}}
                     .dump()),
        digest(options.cache_dir.empty() ? 0 : xxh64_of(settings, digest_of(files->checkpoint))) {}

  std::unique_ptr<VisionModel> files;  // until it is loaded
  const VisionSpec spec;
  const std::unique_ptr<ModelBackend> backend;
  VisionExecutor executor;
  const std::string settings;
  const uint64_t digest;
};

ImageEncoder::ImageEncoder(const std::filesystem::path& path, const EngineOptions& options,
                           const ModelSpec& model, DiskCache* disk)
    : path_(tower_path(path, options)), options_(options), model_(model), disk_(disk) {
  options_.deterministic = true;  // or else a hit in the cache could change a reply
  options_.progress = nullptr;
}

ImageEncoder::~ImageEncoder() = default;

ImageEncoder::Tower& ImageEncoder::tower() {
  const std::scoped_lock lock(opening_);
  if (tower_) return *tower_;
  require(!path_.empty(), "a GGUF model needs an mmproj file to see images");
  auto opened = std::make_unique<Tower>(path_, options_);
  if (opened->spec.output_width != model_.image_width()) {
    fail(ErrorCode::kBadFile, to_utf8(path_), ": is for another model: its tower gives ",
         opened->spec.output_width, " features, where this model takes ", model_.image_width());
  }
  tower_ = std::move(opened);
  return *tower_;
}

std::string ImageEncoder::settings() { return tower().settings; }

int64_t ImageEncoder::count_tokens(const Image& image) {
  const VisionSpec& spec = tower().spec;
  const bool has_axes = spec.positions.kind == LearnedPositions::kAxes;
  const int64_t longest = has_axes ? spec.positions.side : VisionExecutor::kMaxPatches;
  const auto fits = [&](int64_t side) {
    if (spec.image_size != 0) return side == spec.image_size;
    return side > 0 && side % spec.token_size() == 0 && side / spec.patch_size <= longest;
  };
  require(fits(image.width) && fits(image.height), "the vision tower cannot take ", image.width,
          " by ", image.height, " pixels");
  require(std::ssize(image.pixels) == 3 * image.width * image.height && !image.digest.empty(),
          "an image needs three bytes for each pixel, and a digest");
  const int64_t patches = (image.width / spec.patch_size) * (image.height / spec.patch_size);
  require(patches <= VisionExecutor::kMaxPatches, "an image has ", patches,
          " patches, but may have at most ", VisionExecutor::kMaxPatches);
  return patches / (spec.merge * spec.merge);
}

PromptImages ImageEncoder::place(const Generation& generation) {
  PromptImages placed(model_.images);
  for (Range tokens; const auto& [first, image] : generation.images) {
    const int64_t count = count_tokens(*image);
    require(first >= tokens.end && first < std::ssize(generation.prompt) - count, "the ", count,
            " tokens of an image must lie apart from other images, and before the prompt's last");
    tokens = {first, first + count};
    if (model_.images.are_spans) {
      require(count <= PromptImages::kMaxSpan, "an image has ", count,
              " tokens, but with this model may have at most ", PromptImages::kMaxSpan,
              "; lower max_soft_tokens in its processor's config");
      require(!generation.score_prompt && generation.logits_from.value_or(tokens.end) >= tokens.end,
              "this model gives no logits before the end of its last image");
    }
    const std::string salt = std::to_string(tower().digest) + " " + std::to_string(image->width) +
                             " " + std::to_string(image->height) + " " + image->digest;
    placed.add({image, salt, tokens, image->width / tower().spec.token_size()});
  }
  return placed;
}

bool ImageEncoder::recall(PromptImage& image) {
  const auto found = std::ranges::find(recent_, image.salt, &decltype(recent_)::value_type::first);
  if (found != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, found);
    image.embeddings = found->second;
  } else if (disk_ != nullptr) {
    auto stored = disk_->find_embeddings(image.salt, image.tokens.size() * model_.image_width());
    if (!stored) return false;
    image.embeddings = std::make_shared<std::vector<float>>(std::move(*stored));
    remember(image);
  }
  return image.embeddings != nullptr;
}

void ImageEncoder::remember(const PromptImage& image) {
  recent_.emplace_front(image.salt, image.embeddings);
  int64_t bytes = 0;
  for (const auto& [salt, embeddings] : recent_) bytes += 4 * std::ssize(*embeddings);
  while (recent_.size() > 1 && (bytes > kMostRecentBytes || recent_.size() > kMostRecentImages)) {
    bytes -= 4 * std::ssize(*recent_.back().second);
    recent_.pop_back();
  }
}

bool ImageEncoder::encode(const std::shared_ptr<PromptImage>& image, Clock::time_point deadline) {
  Tower& own = tower();
  while (!image->embeddings && !(begun_.lock() != image && recall(*image))) {
    InterruptScope::throw_if_requested();
    if (Clock::now() > deadline) return false;
    std::shared_ptr<PromptImage> current = std::exchange(begun_, {}).lock();  // in case this throws
    if (!current) own.executor.begin((current = image)->image);
    std::optional<std::vector<float>> result = own.executor.advance();
    if (!result) {
      begun_ = current;
      continue;
    }
    ++encoded_;
    own.files.reset();
    if (disk_ != nullptr) disk_->save_embeddings(current->salt, *result);
    current->embeddings = std::make_shared<std::vector<float>>(std::move(*result));
    remember(*current);
  }
  return true;
}

}  // namespace foveal::engine
