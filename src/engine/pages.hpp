#pragma once

#include <deque>

#include "engine/page_pool.hpp"

namespace foveal {

/// The pools of a model, and the tree of the prefixes whose pages they hold.
struct PageStore {
  PageStore(std::span<const Footprint::Pool> shapes, std::span<const int64_t> sizes);

  std::shared_ptr<Prefix> root;
  std::deque<PagePool> pools;
};

/// The pages of one sequence, which go back to their pools with it.
class Pages {
 public:
  explicit Pages(PageStore& store)
      : store_(store), lists_(store.pools.size()), first_held_(store.pools.size()) {}
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { clear(); }

  const PageLists& lists() const { return lists_; }
  /// Tokens whose keys have been computed.
  int64_t length() const { return length_; }

  /// Do the pools have enough, as they are now, for it to reach this length?
  bool could_reach(int64_t length) const;
  /// Takes pages for as many of `wanted` more tokens as it can, and gives that number.
  int64_t reserve(int64_t wanted);
  /// Counts some more tokens as computed.
  void advance(int64_t tokens) noexcept;
  /// Lets go of window pages that are more than `slack` tokens out of sight, or their pool's.
  void slide(int64_t slack) noexcept;
  void clear() noexcept;

  /// Skips ahead over as much of `tokens` as the tree has pages for, but never over the last.
  void adopt(std::span<const int64_t> tokens);
  /// Offers its full pages to later sequences that begin with the same tokens.
  void share(std::span<const int64_t> tokens) noexcept;

 private:
  /// Of the pages that the token at `position` sees, beyond the kept ones.
  int64_t first_seen(size_t pool, int64_t position) const;
  int64_t kept_pages(size_t pool) const;
  int64_t usable_pages() const;
  void release_pages() noexcept;
  Prefix& last_prefix() const { return path_.empty() ? *store_.root : *path_.back(); }

  PageStore& store_;
  PageLists lists_;
  std::vector<int64_t> first_held_;  // for each pool: pages from the kept ones up to this are gone
  int64_t length_ = 0;
  std::vector<std::shared_ptr<Prefix>> path_;  // its pages' nodes, as far as they are known
};

}  // namespace foveal
