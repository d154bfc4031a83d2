#include "attention/cache_layout.hpp"

#include <algorithm>

namespace foveal {
namespace {

constexpr int64_t kMaxPageSize = int64_t{1} << 24;
constexpr int64_t kMaxPages = int64_t{1} << 38;

void check_entries(const Argument& argument, size_t entries, int64_t needed, int64_t requests) {
  require(static_cast<int64_t>(entries) == needed, argument.name(), " has ", entries,
          " entries, but needs ", needed, " for ", requests, " requests");
}

}  // namespace

CacheLayout::CacheLayout(const Keys& keys, KvLayout layout)
    : paged_(std::holds_alternative<PageTable>(keys)), heads_first_(layout == KvLayout::kHND) {
  require(heads_first_ || layout == KvLayout::kNHD, "layout is ", static_cast<int>(layout),
          ", but must be NHD or HND");
  if (paged_) {
    page_size_ = std::get<PageTable>(keys).page_size;
    check_range("page_size", page_size_, 1, kMaxPageSize);
  } else {
    pages_ = {0};
  }
}

std::vector<CacheLayout::Extent> CacheLayout::add(const std::string& name, const Keys& keys,
                                                  int64_t requests) {
  require(std::holds_alternative<PageTable>(keys) == paged_, name, " is ",
          paged_ ? "ragged" : "paged", ", but needs to be ", paged_ ? "paged" : "ragged",
          " like the requests' own keys");
  return std::visit([&](const auto& kind) { return read(name + ".", kind, requests); }, keys);
}

std::vector<CacheLayout::Extent> CacheLayout::read(const std::string& name, const RaggedKeys& keys,
                                                   int64_t requests) {
  const std::string indptr_name = name + "indptr";
  const Argument argument(indptr_name, keys.indptr);
  const std::vector<int64_t> indptr = argument.indptr(kMaxPosition);
  check_entries(argument, indptr.size(), requests + 1, requests);
  needed_ = std::max(needed_, indptr.back());
  std::vector<Extent> extents(requests);
  for (int64_t index = 0; index < requests; ++index) {
    extents[index] = {0, indptr[index], indptr[index + 1] - indptr[index]};
  }
  return extents;
}

std::vector<CacheLayout::Extent> CacheLayout::read(const std::string& name, const PageTable& table,
                                                   int64_t requests) {
  require(table.page_size == page_size_, name, "page_size is ", table.page_size,
          ", but needs to be ", page_size_, " like the requests' own");
  const std::string indptr_name = name + "indptr";
  const std::string indices_name = name + "indices";
  const std::string lengths_name = name + "last_page_lengths";
  const Argument indptr_argument(indptr_name, table.indptr);
  const Argument lengths_argument(lengths_name, table.last_page_lengths);

  const std::vector<int64_t> indptr = indptr_argument.indptr(kMaxPosition / page_size_);
  check_entries(indptr_argument, indptr.size(), requests + 1, requests);
  const std::vector<int64_t> lengths = lengths_argument.indices(INT64_MIN, INT64_MAX);
  check_entries(lengths_argument, lengths.size(), requests, requests);

  // Engines keep one long buffer of indices: what lies past the last request is not read.
  Tensor used = table.indices;
  Argument(indices_name, used).holds(kIndexTypes, Device::kCpu).has_rank(1, "a list of pages");
  require(indptr.back() <= used.shape[0], indptr_name, " ends at ", indptr.back(), ", but ",
          indices_name, " has only ", used.shape[0], " entries");
  used.shape[0] = indptr.back();
  const std::vector<int64_t> indices = Argument(indices_name, used).indices(0, kMaxPages);

  std::vector<Extent> extents(requests);
  for (int64_t index = 0; index < requests; ++index) {
    const int64_t count = indptr[index + 1] - indptr[index];
    require(count == 0 || (lengths[index] >= 1 && lengths[index] <= page_size_), lengths_name, "[",
            index, "] is ", lengths[index], ", but must be from 1 to the page size, ", page_size_);
    extents[index] = {std::ssize(pages_), 0,
                      count == 0 ? 0 : (count - 1) * page_size_ + lengths[index]};
    for (int64_t entry = indptr[index]; entry < indptr[index + 1]; ++entry) {
      pages_.push_back(indices[entry]);
      needed_ = std::max(needed_, indices[entry] + 1);
    }
  }
  return extents;
}

Rows CacheLayout::view(const Argument& cache, int64_t heads, int64_t size) const {
  const int rank = paged_ ? 4 : 3;
  const bool headless = heads == 1 && cache->rank == rank - 1;
  const bool heads_first = heads_first_ && !headless;
  const char* axes =
      paged_ ? (heads_first ? "[pages, KV heads, page size, size] (HND)"
                            : "[pages, page size, KV heads, size] (NHD)")
             : (heads_first ? "[KV heads, tokens, size] (HND)" : "[tokens, KV heads, size] (NHD)");
  if (!headless) cache.has_rank(rank, axes);
  Tensor full = paged_ ? *cache : insert_axis(*cache, 0);
  if (headless) full = insert_axis(full, 2);

  const int64_t held = paged_ ? full.shape[0] : full.shape[heads_first ? 2 : 1];
  std::array<int64_t, 4> shape{full.shape[0], paged_ ? page_size_ : held, heads, size};
  if (heads_first) std::swap(shape[1], shape[2]);
  require(std::ranges::equal(shape_of(full).sizes, shape), cache.name(), " has shape ",
          shape_of(*cache), ", but needs ", Shape{std::span(shape).last(rank)}, ": ", axes);
  if (paged_) {
    require(held >= needed_, "indices holds page index ", needed_ - 1, ", but ", cache.name(),
            " has only ", held, " pages");
  } else {
    require(held >= needed_, "indptr ends at ", needed_, ", but ", cache.name(), " has only ", held,
            " tokens");
  }
  return Rows(full, heads_first);
}

}  // namespace foveal
