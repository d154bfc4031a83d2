#include "runtime/vision_executor.hpp"

#include <numeric>

#include "core/interrupt.hpp"

namespace foveal::engine {
namespace {

constexpr int64_t kMostChunkPatches = 1024;
constexpr int64_t kLeastChunkPatches = 96;  // with fewer, GEMMs wait for their weights
constexpr int64_t kPieceOperations = 16'000'000'000;
constexpr int64_t kMostKeptPatches = 4096;  // the memory of a larger image is given back

Placement for_patches(Placement placement) {
  placement.max_tokens = kMostChunkPatches;
  placement.keeps_keys = false;
  return placement;
}

/// The first has none of the blocks, and embeds the patches.
std::vector<Range> divide_into_stages(const VisionSpec& spec) {
  std::vector<Range> stages{{}};
  for (int64_t index = 0; index < std::ssize(spec.blocks); ++index) {
    const auto stores = [&](int64_t block) {
      return spec.blocks[block]->reach() == Block::Reach::kWritesCache;
    };
    if (index == 0 || stores(index) || stores(index - 1)) stages.push_back({index, index});
    ++stages.back().end;
  }
  return stages;
}

}  // namespace

VisionExecutor::VisionExecutor(const VisionSpec& spec, const Placement& placement, Dry /*unused*/)
    : spec_(spec),
      placement_(for_patches(placement)),
      placer_(placement_, nullptr, groups_, {}),
      stage_blocks_(divide_into_stages(spec)),
      arena_(kMostChunkPatches),
      pixels_(unbacked(DType::kFloat32, {kMostChunkPatches, spec.patch_embedding.inputs()})),
      grid_{spec.merge, spec.merge} {
  pages_[0].pages.resize(ceil_div(merged_, kPageSize));
  while (!is_loaded()) {
    load_stage();
    run(stages_.back(), {0, merged_},
        {unbacked(DType::kFloat32, {merged_, spec.width()}),
         unbacked(DType::kFloat32, {1, spec.output_width})});
  }
}

VisionExecutor::VisionExecutor(const VisionSpec& spec, const Placement& placement,
                               OnPlaced on_placed)
    : spec_(spec),
      placement_(for_patches(placement)),
      memory_(MemoryPlan{.pages = {1}}),
      placer_(placement_, &*memory_, groups_, std::move(on_placed)),
      stage_blocks_(divide_into_stages(spec)) {
  const VisionExecutor dry(spec, placement, Dry{});
  const Footprint& footprint = dry.placer_.footprint;
  memory_->activation_bytes = 4 * dry.arena_.peak_floats();
  if (const int64_t free = placement.backend.capacity().free_bytes; footprint.weight_bytes > free) {
    fail(ErrorCode::kOutOfMemory, "the vision tower needs ", footprint.weight_bytes,
         " bytes of memory, but ", free, " are available");
  }
  patch_operations_ = footprint.layer_operations / (std::ssize(stage_blocks_) / 2);
  if (!footprint.pools.empty()) key_operations_ = footprint.pools[0].key_operations;
}

Layer VisionExecutor::place_patch_embedding() {
  return [pixel_norm = placer_.place(spec_.pixel_norm), norm = placer_.place(spec_.embedding_norm),
          linear = placer_.replicated(spec_.patch_embedding)](Forward& forward, const Tensor& x,
                                                              const Tensor& out, bool) {
    if (!norm) return forward.project("patches", x, pixel_norm, *linear, out, true);
    const Tensor embedded = forward.project("patches", x, pixel_norm, *linear);
    forward.norm_gate_add({.x = embedded, .norm = &norm, .kept = 1}, out);
  };
}

void VisionExecutor::load_stage() {
  std::vector<Layer> layers;
  if (stages_.empty()) layers.push_back(place_patch_embedding());
  if (stages_.empty() && memory_) {
    arena_ = ActivationArena(placer_.allocate(DType::kFloat32, {memory_->activation_bytes / 4}));
    pixels_ =
        placer_.allocate(DType::kFloat32, {kMostChunkPatches, spec_.patch_embedding.inputs()});
  }
  const Range blocks = stage_blocks_[stages_.size()];
  for (const auto& block : std::span(spec_.blocks).subspan(blocks.begin, blocks.size())) {
    layers.push_back(placer_.place(*block));
  }
  stages_.push_back(std::move(layers));
}

void VisionExecutor::begin(std::shared_ptr<const Image> image) {
  image_ = std::move(image);
  grid_ = {image_->height / spec_.patch_size, image_->width / spec_.patch_size};
  pieces_done_ = 0;
  resize(grid_.size());
}

void VisionExecutor::resize(int64_t patches) {
  const int64_t tokens = patches / merged_;
  const int64_t fitting = kPieceOperations / (patch_operations_ + patches * key_operations_);
  const int64_t most = std::clamp(fitting, kLeastChunkPatches, kMostChunkPatches) / merged_;
  const int64_t count = ceil_div(tokens, std::max<int64_t>(most, 1));
  chunk_size_ = merged_ * ceil_div(tokens, std::max<int64_t>(count, 1));
  if (!chunks_.empty() && chunks_[0].residual.shape[0] != chunk_size_) chunks_.clear();
  chunks_.resize(std::min<int64_t>(std::ssize(chunks_), count));
  while (std::ssize(chunks_) * chunk_size_ < patches) {
    chunks_.push_back(
        {placer_.allocate(DType::kFloat32, {chunk_size_, spec_.width()}),
         placer_.allocate(DType::kFloat32, {chunk_size_ / merged_, spec_.output_width})});
  }
  const int64_t pages = std::max<int64_t>(ceil_div(patches, kPageSize), 1);
  if (memory_) memory_->pages[0] = pages;
  pages_[0].pages.resize(pages);
  std::iota(pages_[0].pages.begin(), pages_[0].pages.end(), 0);
  for (KvCacheGroup& group : groups_.attention) group.resize(pages, placement_.backend);
}

std::optional<std::vector<float>> VisionExecutor::advance() {
  const InterruptScope never([]() noexcept { return false; });  // the residual changes in place
  const int64_t count = ceil_div(grid_.size(), chunk_size_);
  const auto patches_of = [&](int64_t chunk) {
    return Range{0, chunk_size_}.shift(chunk * chunk_size_).intersect({0, grid_.size()});
  };
  const auto [stage, chunk] = std::div(pieces_done_++, count);
  if (stage == std::ssize(stages_)) load_stage();
  run(stages_[stage], patches_of(chunk), chunks_[chunk]);
  if (pieces_done_ < count * std::ssize(stage_blocks_)) return std::nullopt;

  std::vector<float> all;
  all.reserve(grid_.size() / merged_ * spec_.output_width);
  for (int64_t each = 0; each < count; ++each) {
    const std::span<const float> own = placement_.backend.read(
        slice(chunks_[each].embeddings, 0, {0, patches_of(each).size() / merged_}));
    all.insert(all.end(), own.begin(), own.end());
  }
  image_.reset();
  if (grid_.size() > kMostKeptPatches) resize(0);
  return all;
}

Grid VisionExecutor::place_of(int64_t patch) const {
  const int64_t merge = spec_.merge;
  const auto [row, column] = std::div(patch / merged_, grid_.columns / merge);
  return {row * merge + patch % merged_ / merge, column * merge + patch % merge};
}

void VisionExecutor::run(const std::vector<Layer>& stage, Range patches, const Chunk& chunk) {
  batch_.clear();
  batch_.sequences.push_back({{0, patches.size()}, patches.begin, 0, pages_});
  for (int64_t patch = patches.begin; patch < patches.end; ++patch) {
    const auto [row, column] = place_of(patch);
    batch_.tokens.push_back({.span_end = grid_.size(),
                             .row = static_cast<int32_t>(row),
                             .column = static_cast<int32_t>(column)});
  }
  const bool dry = !memory_;
  ModelBackend& backend = placement_.backend;
  Forward forward{placement_, arena_, nullptr, dry, &batch_};
  forward.image_embeddings = slice(chunk.embeddings, 0, {0, patches.size() / merged_});
  const Tensor residual = slice(chunk.residual, 0, {0, patches.size()});
  const BackendHold hold(dry ? nullptr : &backend);
  const bool is_first = &stage == stages_.data();
  if (!is_first) groups_.prepare(forward);
  const Tensor x = is_first ? upload_inputs(forward, patches, residual) : residual;
  for (const Layer& layer : stage) {
    arena_.clear();
    layer(forward, x, residual, true);
  }
  if (!dry) backend.read(slice(residual, 0, {}));  // the next piece plans into the same memory
}

/// The residual begins as the position embeddings. Gives the patches' normalized pixels.
Tensor VisionExecutor::upload_inputs(const Forward& forward, Range patches,
                                     const Tensor& residual) {
  if (forward.dry) return slice(pixels_, 0, patches);
  std::array<std::array<float, 256>, 3> levels{};
  for (int channel = 0; channel < 3; ++channel) {
    for (float level = 0; float& value : levels[channel]) {
      value = (level++ / 255 - spec_.mean[channel]) / spec_.deviation[channel];
    }
  }
  const int64_t side = spec_.patch_size;
  const int64_t width = spec_.width();
  const auto [pixel_stride, channel_stride] = spec_.channels_last
                                                  ? std::pair<int64_t, int64_t>(3, 1)
                                                  : std::pair<int64_t, int64_t>(1, side * side);
  staged_pixels_.resize(patches.size() * 3 * side * side);
  staged_positions_.assign(patches.size() * width, 0);
  for (int64_t index = 0; index < patches.size(); ++index) {
    const Grid place = place_of(patches.begin + index);
    spec_.positions.add(grid_, place, std::span(staged_positions_).subspan(index * width, width));
    float* out = &staged_pixels_[index * 3 * side * side];
    for (int64_t row = place.rows * side; row < (place.rows + 1) * side; ++row) {
      const uint8_t* pixel = &image_->pixels[3 * (row * image_->width + place.columns * side)];
      for (int64_t column = 0; column < side; ++column, out += pixel_stride) {
        for (int channel = 0; channel < 3; ++channel) {
          out[channel * channel_stride] = levels[channel][*pixel++];
        }
      }
    }
  }
  forward.upload(staged_positions_, residual);
  return forward.upload(staged_pixels_, pixels_);
}

}  // namespace foveal::engine
