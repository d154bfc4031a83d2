#pragma once

#include <atomic>
#include <list>
#include <utility>

#include "kv_cache/prefix_tree.hpp"
#include "runtime/footprint.hpp"

namespace foveal::engine {

/// Bytes that pools may still take of the process's memory, as they touch new pages.
using MemoryBudget = std::atomic<int64_t>;

/// Deals out the page numbers of layers with one window. Freed pages go out before new ones, so
/// that memory follows use. Pages in the prefix cache go last, the longest unused first.
class PagePool {
 public:
  /// It may have `assured` pages whatever the budget.
  PagePool(size_t index, const Footprint::Pool& shape, int64_t assured, MemoryBudget* budget)
      : index(index), shape(shape), assured_(assured), budget_(budget) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;
  ~PagePool() {
    if (budget_) *budget_ += std::ssize(pages_) * shape.page_bytes;
  }

  int64_t used() const { return std::ssize(used_); }
  int64_t evictable() const { return std::ssize(idle_); }
  int64_t available() const { return capacity() - used(); }

  int64_t kept_pages() const { return ceil_div(shape.keep, kPageSize); }
  /// Of the pages that the token at `position` sees, beyond the kept ones.
  int64_t first_seen(int64_t position) const {
    return std::max(kept_pages(), (position - shape.window + 1) / kPageSize);
  }

  /// One must have been available. If another engine has spent the budget since, it is overdrawn.
  int64_t take() {
    if (free_.empty() && (std::ssize(pages_) < capacity() || idle_.empty())) {
      std::list<int64_t> fresh{std::ssize(pages_)};
      pages_.push_back({.place = fresh.begin()});
      free_.splice(free_.end(), fresh);
      if (budget_) *budget_ -= shape.page_bytes;
    }
    if (free_.empty()) {
      std::exchange(pages_[idle_.front()].prefix, nullptr)->pages[index] = kNoPage;
      free_.splice(free_.end(), idle_, idle_.begin());
    }
    const int64_t number = free_.back();
    hold(number);
    return number;
  }

  void hold(int64_t number) noexcept {
    Page& page = pages_[number];
    if (page.users++ == 0) used_.splice(used_.end(), home_of(page), page.place);
  }

  void release(int64_t number) noexcept {
    Page& page = pages_[number];
    if (--page.users == 0) home_of(page).splice(home_of(page).end(), used_, page.place);
  }

  /// Makes a full page that is in use the prefix's, unless that has one.
  void share(int64_t number, const std::shared_ptr<Prefix>& prefix) noexcept {
    if (prefix->pages[index] != kNoPage) return;
    prefix->pages[index] = number;
    pages_[number].prefix = prefix;
  }

  const size_t index;
  const Footprint::Pool shape;

 private:
  struct Page {
    int64_t users = 0;
    std::shared_ptr<Prefix> prefix;
    std::list<int64_t>::iterator place;  // in one of the lists
  };

  std::list<int64_t>& home_of(const Page& page) { return page.prefix ? idle_ : free_; }

  int64_t capacity() const {
    if (!budget_) return shape.size;
    const int64_t more = std::max<int64_t>(*budget_, 0) / shape.page_bytes;
    return std::min(shape.size, std::max(assured_, std::ssize(pages_) + more));
  }

  int64_t assured_;
  MemoryBudget* budget_;
  std::vector<Page> pages_;  // that have ever gone out
  std::list<int64_t> used_, free_, idle_;
};

}  // namespace foveal::engine
