// Where a batch's keys lie in a ragged or paged cache, and whether a given cache holds them.
#pragma once

#include <string>
#include <vector>

#include "attention/checks.hpp"

namespace foveal {

class CacheLayout {
 public:
  /// One request's keys.
  struct Extent {
    int64_t first_page;  // in pages()
    int64_t first_slot;
    int64_t keys;
  };

  /// The kind of cache, and its page size, are those of `keys`.
  CacheLayout(const Keys& keys, KvLayout layout);

  /// Reads and checks the index arrays of `requests` requests. Errors begin with `name`.
  std::vector<Extent> add(const std::string& name, const Keys& keys, int64_t requests);

  /// Checks that `cache` holds all that was added, with these heads.
  Rows view(const Argument& cache, int64_t heads, int64_t size) const;

  /// A ragged cache is one long page.
  int64_t page_size() const { return page_size_; }
  const std::vector<int64_t>& pages() const { return pages_; }

 private:
  std::vector<Extent> read(const std::string& name, const RaggedKeys& keys, int64_t requests);
  std::vector<Extent> read(const std::string& name, const PageTable& table, int64_t requests);

  bool paged_;
  bool heads_first_;
  int64_t page_size_ = kMaxPosition;
  std::vector<int64_t> pages_;
  int64_t needed_ = 0;  // pages, or tokens if ragged
};

}  // namespace foveal
