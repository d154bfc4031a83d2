// The prompt cache on disk: which pages go there, and which come back.
#pragma once

#include "kv_cache/disk_store.hpp"
#include "kv_cache/manager.hpp"

namespace foveal::engine {

class Executor;

/// Nothing that goes wrong here does more than make a prompt be computed again.
class DiskCache {
 public:
  /// What it knows of one sequence.
  struct Sequence {
    std::vector<uint64_t> digests;         // of the tokens up to each page's end
    std::vector<std::vector<bool>> saved;  // [pool][page]
    std::optional<DiskStore::Time> used;
    int64_t full_pages = 0;   // at the last save
    int64_t found_pages = 0;  // in memory or on disk, when it began
    bool is_restored = false;
  };
  enum class Moment { kInPrompt, kInReply, kAtEnd };

  /// Entries under another `fingerprint` are left alone.
  DiskCache(KvCacheManager& kv_cache, Executor& executor, const std::filesystem::path& folder,
            int64_t most_bytes, uint64_t fingerprint)
      : kv_cache_(kv_cache),
        executor_(executor),
        store_(folder, most_bytes),
        fingerprint_(fingerprint) {}

  /// As KvCacheManager::match_prefix, and only once.
  void restore(Sequence& sequence, Allocation& own, std::span<const int64_t> tokens);
  /// Copies the full pages of `tokens`, which must have been computed, for another thread to write.
  void save(Sequence& sequence, const Allocation& own, std::span<const int64_t> tokens,
            Moment moment) noexcept;
  /// Of a sequence whose logits were not finite, since a bad token can spoil those before it.
  void forget(const Sequence& sequence) noexcept;

  /// Of the image with this salt, which must have so many values.
  std::optional<std::vector<float>> find_embeddings(const std::string& salt, int64_t size);
  void save_embeddings(const std::string& salt, const std::vector<float>& values);

 private:
  void digest(Sequence& sequence, const Allocation& own, std::span<const int64_t> tokens) const;
  /// And writes any entry.
  void mark_used(const std::string& name, std::optional<DiskEntry> entry) noexcept;

  KvCacheManager& kv_cache_;
  Executor& executor_;
  DiskStore store_;
  uint64_t fingerprint_;
};

}  // namespace foveal::engine
