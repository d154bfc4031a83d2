#include "kv_cache/disk_store.hpp"

#include <algorithm>
#include <random>
#include <utility>

#include "core/error.hpp"
#include "core/os/process.hpp"
#include "core/path.hpp"

namespace foveal::engine {
namespace {

namespace fs = std::filesystem;

/// The share of the limit that is kept free, and so may be written before it is measured again.
constexpr int64_t kSpareShare = 16;
constexpr const char* kExtension = ".page";

int64_t bytes_of(const DiskStore::Change& change) {
  return change.entry ? change.entry->bytes() : 0;
}

}  // namespace

DiskStore::DiskStore(const fs::path& parent, int64_t most_bytes)
    : most_bytes_(most_bytes), uncounted_bytes_(most_bytes), process_(os::process_id()) {
  std::error_code error;
  folder_ = absolute(parent / "foveal-prompts", error);
  if (!error) create_directories(folder_, error);
  if (!error) permissions(folder_, fs::perms::owner_all, error);
  if (error) {
    fail(ErrorCode::kBadFile, "cannot use ", to_utf8(parent),
         " as cache_dir: ", error.default_error_condition().message());
  }
}

DiskStore::~DiskStore() {
  forget_threads_of_parent();
  if (latest_) latest_->wait();
}

/// A fork has none of them, and would wait for ever.
void DiskStore::forget_threads_of_parent() {
  if (std::exchange(process_, os::process_id()) == os::process_id()) return;
  [[maybe_unused]] const std::future<void>* leaked = latest_.release();
  queued_bytes_ = 0;
}

bool DiskStore::has(const std::string& name) const {
  std::error_code ignored;
  return exists(path_of(name), ignored);
}

void DiskStore::remove(const std::string& name) const {
  std::error_code ignored;
  fs::remove(path_of(name), ignored);
}

fs::path DiskStore::path_of(const std::string& name) const { return folder_ / (name + kExtension); }

void DiskStore::apply(std::vector<Change> changes) {
  if (changes.empty()) return;
  forget_threads_of_parent();
  int64_t bytes = 0;
  for (const Change& change : changes) bytes += bytes_of(change);
  auto next = std::make_unique<std::future<void>>();
  auto work = [this, bytes, changes = std::move(changes), earlier = std::move(latest_)]() mutable {
    if (earlier) earlier->wait();
    earlier.reset();
    try {
      for (const Change& change : changes) make(change);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it costs only time
    }
    changes.clear();
    queued_bytes_ -= bytes;
  };
  *next = std::async(std::launch::async, std::move(work));
  queued_bytes_ += bytes;
  latest_ = std::move(next);
}

void DiskStore::make(const Change& change) {
  const fs::path path = path_of(change.name);
  std::error_code error;
  if (!change.used) {
    remove(change.name);
  } else if (change.entry) {
    write(path, *change.entry, *change.used);
  } else if (last_write_time(path, error) < *change.used && !error) {
    last_write_time(path, *change.used, error);
  }
}

void DiskStore::write(const fs::path& path, const DiskEntry& entry, Time used) {
  // A part that a killed process leaves is evicted like an entry.
  const fs::path part = path_of("part-" + std::to_string(std::random_device()()));
  std::error_code error;
  if (write_entry(entry, part)) {
    last_write_time(part, used, error);
    rename(part, path, error);
  }
  fs::remove(part, error);
  uncounted_bytes_ += entry.bytes();
  if (uncounted_bytes_ > most_bytes_ / kSpareShare / 2) evict();
}

void DiskStore::evict() {
  struct File {
    Time used;
    uintmax_t size;
    fs::path path;
  };
  std::vector<File> files;
  uintmax_t total = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    std::error_code gone;
    const Time used = file.last_write_time(gone);
    const uintmax_t size = file.file_size(gone);
    if (gone || file.path().extension() != kExtension) continue;
    files.push_back({used, size, file.path()});
    total += size;
  }
  std::ranges::sort(files, {}, &File::used);
  for (const File& file : files) {
    if (std::cmp_less_equal(total, most_bytes_ - most_bytes_ / kSpareShare)) break;
    std::error_code ignored;
    fs::remove(file.path, ignored);
    total -= file.size;
  }
  uncounted_bytes_ = 0;
}

}  // namespace foveal::engine
