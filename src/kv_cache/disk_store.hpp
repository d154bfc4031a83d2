#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <string>

#include "kv_cache/disk_entry.hpp"

namespace foveal::engine {

/// A folder of entries, bounded in size, which processes may share with no lock: a file gets its
/// name only once it is whole. Changes are made in order by another thread, and may fail unseen.
class DiskStore {
 public:
  using Time = std::filesystem::file_time_type;
  struct Change {
    std::string name;
    std::optional<Time> used;        // the oldest are evicted; with none, it is removed
    std::optional<DiskEntry> entry;  // unless it is there already
  };

  /// It keeps to a folder of its own within `parent`.
  DiskStore(const std::filesystem::path& parent, int64_t most_bytes);
  DiskStore(const DiskStore&) = delete;
  DiskStore& operator=(const DiskStore&) = delete;
  /// Waits for the changes.
  ~DiskStore();

  bool has(const std::string& name) const;
  std::optional<DiskEntry> read(const std::string& name) const { return read_entry(path_of(name)); }
  void remove(const std::string& name) const;
  /// For more bytes that wait to be written.
  int64_t room() const { return kMostQueuedBytes - queued_bytes_; }
  void apply(std::vector<Change> changes);

 private:
  static constexpr int64_t kMostQueuedBytes = int64_t{512} << 20;

  std::filesystem::path path_of(const std::string& name) const;
  void forget_threads_of_parent();
  void make(const Change& change);
  void write(const std::filesystem::path& path, const DiskEntry& entry, Time used);
  void evict();

  std::filesystem::path folder_;
  int64_t most_bytes_;
  int64_t uncounted_bytes_;  // written since the folder was last measured
  std::atomic<int64_t> queued_bytes_ = 0;
  int64_t process_;
  std::unique_ptr<std::future<void>> latest_;  // which waits for those before it
};

}  // namespace foveal::engine
