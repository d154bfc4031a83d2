#pragma once

#include <chrono>
#include <list>
#include <mutex>

#include "engine/loading.hpp"
#include "engine/prompt_images.hpp"
#include "kv_cache/disk_cache.hpp"

namespace foveal::engine {

/// From images to embeddings. It opens the vision tower when it is first needed, and keeps recent
/// results, since the prefix cache has only whole pages and only of the same prefix.
class ImageEncoder {
 public:
  using Clock = std::chrono::steady_clock;

  /// `path` is the language model's.
  ImageEncoder(const std::filesystem::path& path, const EngineOptions& options,
               const ModelSpec& model, DiskCache* disk);
  ImageEncoder(const ImageEncoder&) = delete;
  ImageEncoder& operator=(const ImageEncoder&) = delete;
  ~ImageEncoder();

  // Any thread may call these two.
  /// JSON: the model_type, the image_processor, and the tower's token_size and image_size.
  std::string settings();
  /// Checks a generation's images.
  PromptImages place(const Generation& generation);

  /// Whether the image has its embeddings by the deadline. One that was begun is finished first.
  bool encode(const std::shared_ptr<PromptImage>& image, Clock::time_point deadline);
  int64_t encoded() const { return encoded_; }

 private:
  struct Tower;

  Tower& tower();
  int64_t count_tokens(const Image& image);
  bool recall(PromptImage& image);
  void remember(const PromptImage& image);

  const std::filesystem::path path_;
  EngineOptions options_;
  const ModelSpec& model_;
  DiskCache* disk_;

  std::mutex opening_;
  std::unique_ptr<Tower> tower_;
  std::weak_ptr<PromptImage> begun_;
  int64_t encoded_ = 0;
  std::list<std::pair<std::string, Embeddings>> recent_;  // by salt, the latest first
};

}  // namespace foveal::engine
