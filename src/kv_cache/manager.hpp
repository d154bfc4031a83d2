#pragma once

#include <deque>
#include <functional>

#include "kv_cache/page_pool.hpp"

namespace foveal::engine {

/// What one sequence holds of the KV cache. Only the manager changes it, apart from its salts.
struct Allocation {
  std::vector<PageList> pages;  // for each pool
  int64_t length = 0;           // tokens whose keys have been computed
  /// By token: what else its keys depend on, such as the image that a placeholder id stands for.
  std::map<int64_t, std::string> salts;
  std::vector<std::shared_ptr<Prefix>> path;  // its pages in the prefix tree, as far as known

  /// The same pages, but for one in each pool.
  struct Branch {
    int64_t page;
    std::vector<PageList> pages;
  };
  std::vector<Branch> branches;  // until the next commit
};

/// Deals out the pages of the KV cache and of recurrent state, and keeps the prefix cache. It knows
/// page numbers, but neither what pages hold nor what tokens mean.
class KvCacheManager {
 public:
  /// With a `budget`, a pool is assured of only one `context`, or an eighth of its size if more.
  KvCacheManager(std::span<const Footprint::Pool> shapes, int64_t context,
                 MemoryBudget* budget = nullptr);

  Allocation start() const { return {std::vector<PageList>(pools_.size())}; }
  /// Do the pools have enough, as they are now, for it to reach this length?
  bool could_reach(const Allocation& own, int64_t length) const;
  /// Takes pages for as many of `wanted` more tokens as it can, and gives that number.
  int64_t reserve(Allocation& own, int64_t wanted);
  /// Adds a branch with a page of its own for the reserved token at `index`, if there is room.
  bool fork(Allocation& own, int64_t index);
  /// Counts the first so many reserved tokens as computed, and keeps them as `branch` has them, if
  /// one is given. The rest, such as rejected draft tokens, roll back: their slots are written
  /// again.
  void commit(Allocation& own, int64_t tokens, std::optional<size_t> branch = {}) noexcept;
  void drop_branches(Allocation& own) noexcept;
  /// Releases window pages that are more than `slack` tokens out of sight, or their pool's.
  void slide(Allocation& own, int64_t slack) noexcept;
  void release(Allocation& own) noexcept;

  /// Skips ahead over as much of `tokens` as the prefix cache has, but never over the last.
  void match_prefix(Allocation& own, std::span<const int64_t> tokens);
  using HasPage = std::function<bool(size_t pool, int64_t page)>;
  /// Writes the page of that number. If it fails, the source no longer has it.
  using FillPage = std::function<bool(size_t pool, int64_t page, int64_t number)>;
  /// As match_prefix, once the prefix cache has taken what it lacks from another source.
  void import_prefix(Allocation& own, std::span<const int64_t> tokens, const HasPage& has,
                     const FillPage& fill);
  /// Offers its full pages to later sequences that begin with the same tokens and salts.
  void share_prefix(Allocation& own, std::span<const int64_t> tokens) noexcept;

  const std::deque<PagePool>& pools() const { return pools_; }

 private:
  int64_t usable_pages(const Allocation& own, const HasPage& elsewhere = {}) const;
  bool hold_or_fill(Allocation& own, int64_t pages, const FillPage& fill);
  void release_pages(Allocation& own) noexcept;
  Prefix& last_prefix(const Allocation& own) const {
    return own.path.empty() ? *root_ : *own.path.back();
  }

  std::shared_ptr<Prefix> root_;
  std::deque<PagePool> pools_;
};

}  // namespace foveal::engine
