#include "engine/prompt_images.hpp"

namespace foveal::engine {
namespace {

constexpr auto kBegin = [](const auto& image) { return image->tokens.begin; };
constexpr auto kEnd = [](const auto& image) { return image->tokens.end; };

}  // namespace

void PromptImages::add(PromptImage image) {
  image.shift = empty() ? 0 : images_.back()->shift;
  image.position = image.tokens.begin + image.shift;
  if (inputs_.have_grid_positions) {
    const int64_t tokens = image.tokens.size();
    image.shift += std::max(image.columns, tokens / image.columns) - tokens;
  }
  images_.push_back(std::make_shared<PromptImage>(std::move(image)));
}

bool PromptImages::has(const std::string& salt) const {
  return std::ranges::any_of(images_, [&](const auto& image) { return image->salt == salt; });
}

std::map<int64_t, std::string> PromptImages::salts() const {
  std::map<int64_t, std::string> all;
  for (const auto& image : images_) all.emplace(image->tokens.begin, image->salt);
  return all;
}

std::span<const std::shared_ptr<PromptImage>> PromptImages::within(Range tokens) const {
  if (tokens.empty()) return {};
  return {std::ranges::upper_bound(images_, tokens.begin, {}, kEnd),
          std::ranges::lower_bound(images_, tokens.end, {}, kBegin)};
}

Range PromptImages::span_at(int64_t index) const {
  const auto found = within({index, index + 1});
  return inputs_.are_spans && !found.empty() ? found[0]->tokens : Range{index, index};
}

void PromptImages::apply(Batch& batch) const {
  const Batch::Sequence& sequence = batch.sequences.back();
  const Range own = sequence.indices();
  const int64_t to_row = sequence.rows.begin - own.begin;
  for (int64_t index = own.begin; index < own.end && inputs_.have_grid_positions; ++index) {
    const auto before = within({0, index + 1});
    if (before.empty()) continue;
    const PromptImage& image = *before.back();
    Batch::Token& token = batch.tokens[index + to_row];
    token.position = index + image.shift;
    if (!image.tokens.contains(index)) continue;
    token.position = image.position;
    token.row = static_cast<int32_t>((index - image.tokens.begin) / image.columns);
    token.column = static_cast<int32_t>((index - image.tokens.begin) % image.columns);
  }
  for (const auto& image : within(own)) {
    const Range tokens = image->tokens.intersect(own);
    for (int64_t index = tokens.begin; index < tokens.end && inputs_.are_spans; ++index) {
      batch.tokens[index + to_row].span_end = image->tokens.end;
    }
    const int64_t width = std::ssize(*image->embeddings) / image->tokens.size();
    const auto first = image->embeddings->begin() + (tokens.begin - image->tokens.begin) * width;
    batch.embeddings.insert(batch.embeddings.end(), first, first + tokens.size() * width);
    batch.embedded.push_back(tokens.shift(to_row));
  }
}

void PromptImages::release(Range computed) {
  for (const auto& image : within(computed)) {
    if (image->tokens.end <= computed.end) image->embeddings.reset();
  }
}

}  // namespace foveal::engine
