#pragma once

#include <list>
#include <utility>

#include "engine/prefix_tree.hpp"
#include "model/footprint.hpp"

namespace foveal {

/// Deals out the page numbers of layers with one window. Freed pages go out before new ones, so
/// that memory follows use. Pages in the prefix tree go last, the longest unused first.
class PagePool {
 public:
  PagePool(size_t index, const Footprint::Pool& shape, int64_t size)
      : shape(shape), index_(index), size_(size) {}

  int64_t size() const { return size_; }
  int64_t evictable() const { return std::ssize(idle_); }
  int64_t available() const { return size_ - std::ssize(used_); }

  /// One must be available.
  int64_t take() {
    if (free_.empty() && std::ssize(pages_) < size_) {
      std::list<int64_t> fresh{std::ssize(pages_)};
      pages_.push_back({.place = fresh.begin()});
      free_.splice(free_.end(), fresh);
    }
    if (free_.empty()) {
      std::exchange(pages_[idle_.front()].prefix, nullptr)->pages[index_] = kNoPage;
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
    if (prefix->pages[index_] != kNoPage) return;
    prefix->pages[index_] = number;
    pages_[number].prefix = prefix;
  }

  const Footprint::Pool shape;

 private:
  struct Page {
    int64_t users = 0;
    std::shared_ptr<Prefix> prefix;
    std::list<int64_t>::iterator place;  // in one of the lists
  };

  std::list<int64_t>& home_of(const Page& page) { return page.prefix ? idle_ : free_; }

  size_t index_;
  int64_t size_;
  std::vector<Page> pages_;  // that have ever gone out
  std::list<int64_t> used_, free_, idle_;
};

}  // namespace foveal
