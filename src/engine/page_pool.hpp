#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace foveal {

/// Deals out page numbers. Used pages go out before new ones, so that memory follows use.
class PagePool {
 public:
  explicit PagePool(int64_t pages) : pages_(pages) {}

  int64_t available() const { return pages_ - touched_ + std::ssize(returned_); }

 private:
  friend class Pages;

  int64_t pages_;
  int64_t touched_ = 0;
  std::vector<int64_t> returned_;  // with room for every touched page, so returning never throws
};

/// The pages of one sequence, which go back to the pool with it.
class Pages {
 public:
  explicit Pages(PagePool& pool) : pool_(pool) {}
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { release(); }

  std::span<const int64_t> numbers() const { return numbers_; }

  /// Takes nothing, and returns false, unless the pool has enough.
  bool grow_to(int64_t count) {
    if (count - std::ssize(numbers_) > pool_.available()) return false;
    while (std::ssize(numbers_) < count) {
      if (pool_.returned_.empty()) {
        if (pool_.touched_ == static_cast<int64_t>(pool_.returned_.capacity())) {
          pool_.returned_.reserve(2 * pool_.touched_ + 1);
        }
        pool_.returned_.push_back(pool_.touched_++);
      }
      numbers_.push_back(pool_.returned_.back());
      pool_.returned_.pop_back();
    }
    return true;
  }

  void release() noexcept {
    pool_.returned_.insert(pool_.returned_.end(), numbers_.rbegin(), numbers_.rend());
    numbers_.clear();
  }

 private:
  PagePool& pool_;
  std::vector<int64_t> numbers_;
};

}  // namespace foveal
