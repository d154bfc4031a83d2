#pragma once

#include <map>

#include "model/spec.hpp"
#include "runtime/batch.hpp"
#include "runtime/image.hpp"

namespace foveal::engine {

using Embeddings = std::shared_ptr<const std::vector<float>>;  // [tokens, image width]

/// An image in its place in a prompt.
struct PromptImage {
  std::shared_ptr<const Image> image;
  std::string salt;  // all that its embeddings depend on
  Range tokens;
  int64_t columns = 0;    // of tokens
  int64_t position = 0;   // of the first token
  int64_t shift = 0;      // from the index of a token that follows it to its position
  Embeddings embeddings;  // only while they are needed
};

/// What a prompt's images mean for its batches.
class PromptImages {
 public:
  /// The most tokens of a span, which must fit in a step beside any number of decoding requests.
  static constexpr int64_t kMaxSpan = Batch::kMaxTokens - Batch::kMaxOutputs;

  PromptImages() = default;
  explicit PromptImages(const ImageInputs& inputs) : inputs_(inputs) {}

  /// After those that it has.
  void add(PromptImage image);
  bool empty() const { return images_.empty(); }
  bool has(const std::string& salt) const;
  std::map<int64_t, std::string> salts() const;
  /// Those that have any of these tokens.
  std::span<const std::shared_ptr<PromptImage>> within(Range tokens) const;
  /// The tokens that must be in one batch with this one: none, or a whole image.
  Range span_at(int64_t index) const;

  /// Gives the batch's latest sequence its positions, spans and embeddings.
  void apply(Batch& batch) const;
  /// Lets go of the embeddings of images that end among these tokens.
  void release(Range computed);

 private:
  ImageInputs inputs_;
  std::vector<std::shared_ptr<PromptImage>> images_;
};

}  // namespace foveal::engine
