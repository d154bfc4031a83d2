#include "kv_cache/disk_cache.hpp"

#include <set>

#include "core/xxh64.hpp"
#include "runtime/executor.hpp"

namespace foveal::engine {
namespace {

/// Window and recurrent layers keep only what is needed to resume at a multiple of so many pages.
int64_t pages_between_checkpoints(DiskCache::Moment moment) {
  if (moment == DiskCache::Moment::kAtEnd) return 1;
  return moment == DiskCache::Moment::kInPrompt ? 8 : 64;
}

std::string name_of(const DiskCache::Sequence& sequence, size_t pool, int64_t page) {
  return std::to_string(sequence.digests[page]) + "-" + std::to_string(pool);
}

std::vector<int32_t> tokens_through(const Allocation& own, std::span<const int64_t> tokens,
                                    int64_t page) {
  std::vector<int32_t> all(tokens.begin(), tokens.begin() + (page + 1) * kPageSize);
  for (const auto& [index, salt] : own.salts) {
    if (index >= (page + 1) * kPageSize) break;
    all.push_back(static_cast<int32_t>(-1 - index));
    for (const unsigned char byte : salt) all.push_back(byte);
  }
  return all;
}

DiskEntry embeddings_entry(uint64_t fingerprint, const std::string& salt) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(salt.data());
  return {fingerprint, DiskEntry::kEmbeddings, {bytes, bytes + salt.size()}};
}

std::string embeddings_name(uint64_t fingerprint, const std::string& salt) {
  return std::to_string(xxh64_of(salt, fingerprint)) + "-image";
}

}  // namespace

void DiskCache::digest(Sequence& sequence, const Allocation& own,
                       std::span<const int64_t> tokens) const {
  std::vector<uint64_t>& digests = sequence.digests;
  for (int64_t page = std::ssize(digests); page < std::ssize(tokens) / kPageSize; ++page) {
    const uint64_t before = page == 0 ? fingerprint_ : digests.back();
    digests.push_back(xxh64_of(tokens.subspan(page * kPageSize, kPageSize), before));
    for (auto salt = own.salts.lower_bound(page * kPageSize);
         salt != own.salts.lower_bound((page + 1) * kPageSize); ++salt) {
      digests.back() = xxh64_of(salt->second, digests.back() + salt->first);
    }
  }
}

void DiskCache::restore(Sequence& sequence, Allocation& own, std::span<const int64_t> tokens) {
  if (std::exchange(sequence.is_restored, true)) return;
  digest(sequence, own, tokens);
  std::set<std::string> damaged;
  const auto has = [&](size_t pool, int64_t page) {
    const std::string name = name_of(sequence, pool, page);
    return !damaged.contains(name) && store_.has(name);
  };
  const auto fill = [&](size_t pool, int64_t page, int64_t number) {
    const std::string name = name_of(sequence, pool, page);
    const std::optional<DiskEntry> entry = store_.read(name);
    // Tokens are compared whole, so a prompt that is made to share a digest gains nothing.
    if (entry && entry->fingerprint == fingerprint_ && entry->pool == pool &&
        4 * std::ssize(entry->words) == kv_cache_.pools()[pool].shape.page_bytes &&
        entry->tokens == tokens_through(own, tokens, page)) {
      executor_.import_page(pool, number, entry->words);
      return true;
    }
    store_.remove(*damaged.insert(name).first);  // so that it is written again
    return false;
  };
  kv_cache_.import_prefix(own, tokens, has, fill);
  sequence.found_pages = own.length / kPageSize;
}

void DiskCache::save(Sequence& sequence, const Allocation& own, std::span<const int64_t> tokens,
                     Moment moment) noexcept try {
  const int64_t pages = std::ssize(tokens) / kPageSize;
  const bool is_same = std::exchange(sequence.full_pages, pages) == pages;
  if (is_same && moment != Moment::kAtEnd) return;
  digest(sequence, own, tokens);
  if (!sequence.used) sequence.used = DiskStore::Time::clock::now();
  sequence.saved.resize(own.pages.size());

  std::vector<DiskStore::Change> changes;
  int64_t room = store_.room();
  for (const PagePool& pool : kv_cache_.pools()) {
    const PageList& list = own.pages[pool.index];
    std::vector<bool>& saved = sequence.saved[pool.index];
    saved.resize(std::max<int64_t>(std::ssize(saved), pages));
    for (int64_t held = 0; held < std::ssize(list.pages) && room > 0; ++held) {
      const int64_t page = held < list.kept ? held : held + list.dropped;
      const int64_t checkpoint = round_up(page + 1, pages_between_checkpoints(moment)) * kPageSize;
      const bool is_seen = page < pool.kept_pages() || page >= pool.first_seen(checkpoint);
      if (page >= pages || saved[page] || !is_seen) continue;
      // Later pages count as older, since they are of no use without the earlier.
      DiskStore::Change& change = changes.emplace_back(DiskStore::Change{
          name_of(sequence, pool.index, page), *sequence.used - std::chrono::microseconds(page)});
      saved[page] = true;
      // Any file of a later page has not been read, and may be damaged.
      if (page < sequence.found_pages && store_.has(change.name)) continue;
      change.entry = {fingerprint_, static_cast<uint32_t>(pool.index),
                      tokens_through(own, tokens, page),
                      executor_.export_page(pool.index, list[page])};
      room -= pool.shape.page_bytes;
    }
  }
  store_.apply(std::move(changes));
} catch (const std::exception&) {
  return;
}

std::optional<std::vector<float>> DiskCache::find_embeddings(const std::string& salt,
                                                             int64_t size) {
  const std::string name = embeddings_name(fingerprint_, salt);
  std::optional<DiskEntry> entry = store_.read(name);
  const DiskEntry wanted = embeddings_entry(fingerprint_, salt);
  if (!entry || entry->fingerprint != fingerprint_ || entry->pool != wanted.pool ||
      entry->tokens != wanted.tokens || std::ssize(entry->words) != size) {
    return std::nullopt;
  }
  mark_used(name, std::nullopt);
  return std::move(entry->words);
}

void DiskCache::save_embeddings(const std::string& salt, const std::vector<float>& values) {
  if (4 * std::ssize(values) > store_.room()) return;
  DiskEntry entry = embeddings_entry(fingerprint_, salt);
  entry.words = values;
  mark_used(embeddings_name(fingerprint_, salt), std::move(entry));
}

void DiskCache::mark_used(const std::string& name, std::optional<DiskEntry> entry) noexcept try {
  std::vector<DiskStore::Change> changes;
  changes.push_back({name, DiskStore::Time::clock::now(), std::move(entry)});
  store_.apply(std::move(changes));
} catch (const std::exception&) {
  return;
}

void DiskCache::forget(const Sequence& sequence) noexcept try {
  std::vector<DiskStore::Change> changes;
  for (const PagePool& pool : kv_cache_.pools()) {
    for (int64_t page = 0; page < std::ssize(sequence.digests); ++page)
      changes.push_back({name_of(sequence, pool.index, page)});
  }
  store_.apply(std::move(changes));
} catch (const std::exception&) {
  return;
}

}  // namespace foveal::engine
