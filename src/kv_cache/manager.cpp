#include "kv_cache/manager.hpp"

#include <bit>
#include <ranges>

#include "core/scope_exit.hpp"

namespace foveal::engine {
namespace {

/// Of the page after those of the path.
Prefix::Key next_key(const Allocation& own, std::span<const int64_t> tokens) {
  const int64_t first = std::ssize(own.path) * kPageSize;
  Prefix::Key key;
  std::ranges::copy(tokens.subspan(first, kPageSize), key.tokens.begin());
  key.salts.assign(own.salts.lower_bound(first), own.salts.lower_bound(first + kPageSize));
  return key;
}

}  // namespace

KvCacheManager::KvCacheManager(std::span<const Footprint::Pool> shapes, int64_t context,
                               MemoryBudget* budget)
    : root_(std::make_shared<Prefix>(shapes.size())) {
  for (const Footprint::Pool& shape : shapes) {
    pools_.emplace_back(pools_.size(), shape, std::max(shape.pages(context), shape.size / 8),
                        budget);
  }
}

bool KvCacheManager::could_reach(const Allocation& own, int64_t length) const {
  return std::ranges::all_of(pools_, [&](const PagePool& pool) {
    return std::ssize(own.pages[pool.index].pages) + pool.available() >= pool.shape.pages(length);
  });
}

int64_t KvCacheManager::reserve(Allocation& own, int64_t wanted) {
  int64_t pages = ceil_div(own.length + wanted, kPageSize);
  for (const PagePool& pool : pools_) {
    pages = std::min(pages, own.pages[pool.index].end() + pool.available());
  }
  for (PagePool& pool : pools_) {
    PageList& list = own.pages[pool.index];
    while (list.end() < pages) {
      // Room first, so that a failed allocation loses no page.
      list.pages.reserve(std::bit_ceil(list.pages.size() + 1));
      list.pages.push_back(pool.take());
    }
  }
  return std::min(wanted, pages * kPageSize - own.length);
}

bool KvCacheManager::fork(Allocation& own, int64_t index) {
  if (std::ranges::any_of(pools_, [](const PagePool& pool) { return pool.available() < 1; }))
    return false;
  Allocation::Branch fresh{index / kPageSize, own.pages};
  for (PageList& list : fresh.pages)
    list[fresh.page] = kNoPage;  // until it is taken, which may throw
  Allocation::Branch& branch = own.branches.emplace_back(std::move(fresh));
  for (PagePool& pool : pools_) branch.pages[pool.index][branch.page] = pool.take();
  return true;
}

void KvCacheManager::drop_branches(Allocation& own) noexcept {
  for (const auto& [page, pages] : own.branches) {
    for (PagePool& pool : pools_) {
      if (pages[pool.index][page] != kNoPage) pool.release(pages[pool.index][page]);
    }
  }
  own.branches.clear();
}

void KvCacheManager::commit(Allocation& own, int64_t tokens,
                            std::optional<size_t> branch) noexcept {
  for (size_t pool = 0; branch && pool < pools_.size(); ++pool) {
    auto& [page, pages] = own.branches[*branch];
    std::swap(own.pages[pool][page], pages[pool][page]);
  }
  drop_branches(own);
  own.length += tokens;
  slide(own, kMaxPosition);
}

void KvCacheManager::slide(Allocation& own, int64_t slack) noexcept {
  const int64_t known = std::ssize(own.path);
  for (PagePool& pool : pools_) {
    PageList& list = own.pages[pool.index];
    list.kept = pool.kept_pages();
    const int64_t end =
        std::min(pool.first_seen(own.length - std::min(slack, pool.shape.slack)), list.end());
    const Range gone{list.kept + list.dropped, end};
    if (gone.empty()) continue;
    for (int64_t page = gone.begin; page < gone.end; ++page) {
      // Where this sequence left an earlier one, others are likely to leave it too.
      if (page < known && page >= pool.first_seen(known * kPageSize)) {
        pool.share(list[page], own.path[page]);
      }
      pool.release(list[page]);
    }
    list.pages.erase(list.pages.begin() + list.kept, list.pages.begin() + list.kept + gone.size());
    list.dropped += gone.size();
  }
}

void KvCacheManager::release_pages(Allocation& own) noexcept {
  drop_branches(own);
  for (PagePool& pool : pools_) {
    PageList& list = own.pages[pool.index];
    // The last first, so that they are also evicted first.
    for (; !list.pages.empty(); list.pages.pop_back()) pool.release(list.pages.back());
    list.dropped = 0;
  }
  own.length = 0;
}

void KvCacheManager::release(Allocation& own) noexcept {
  release_pages(own);
  own.path.clear();
}

/// The most pages of the path after which a token would find all the pages that it sees.
int64_t KvCacheManager::usable_pages(const Allocation& own, const HasPage& elsewhere) const {
  std::vector<int64_t> last_missing(pools_.size(), -1);
  int64_t usable = 0;
  for (int64_t page = 0; page < std::ssize(own.path); ++page) {
    bool whole = true;
    for (const PagePool& pool : pools_) {
      if (own.path[page]->pages[pool.index] == kNoPage &&
          !(elsewhere && elsewhere(pool.index, page))) {
        if (page < pool.kept_pages()) return usable;
        last_missing[pool.index] = page;
      }
      whole = whole && last_missing[pool.index] < pool.first_seen((page + 1) * kPageSize);
    }
    if (whole) usable = page + 1;
  }
  return usable;
}

void KvCacheManager::match_prefix(Allocation& own, std::span<const int64_t> tokens) {
  while ((own.path.size() + 1) * kPageSize < tokens.size()) {
    std::shared_ptr<Prefix> next = last_prefix(own).find(next_key(own, tokens));
    if (!next) break;
    own.path.push_back(std::move(next));
  }
  const int64_t pages = usable_pages(own);
  if (pages * kPageSize <= own.length) return;

  release_pages(own);
  for (PagePool& pool : pools_) {
    PageList& list = own.pages[pool.index];
    const Range unseen{pool.kept_pages(), pool.first_seen(pages * kPageSize)};
    for (int64_t page = 0; page < pages; ++page) {
      if (unseen.contains(page)) continue;
      pool.hold(list.pages.emplace_back(own.path[page]->pages[pool.index]));
    }
    list.kept = unseen.begin;
    list.dropped = unseen.size();
  }
  own.length = pages * kPageSize;
}

/// Holds all that the token after so many pages of the path sees. False if one could not be filled.
bool KvCacheManager::hold_or_fill(Allocation& own, int64_t pages, const FillPage& fill) {
  for (PagePool& pool : pools_) {
    const Range unseen{pool.kept_pages(), pool.first_seen(pages * kPageSize)};
    std::vector<int64_t>& held = own.pages[pool.index].pages;
    held.reserve(pages);
    std::vector<int64_t> missing;  // for after the others are safe from eviction
    for (int64_t page = 0; page < pages; ++page) {
      if (unseen.contains(page)) continue;
      const int64_t number = own.path[page]->pages[pool.index];
      number == kNoPage ? missing.push_back(page) : pool.hold(held.emplace_back(number));
    }
    for (const int64_t page : missing | std::views::take(std::max<int64_t>(pool.available(), 0))) {
      held.push_back(pool.take());
      if (!fill(pool.index, page, held.back())) return false;
      pool.share(held.back(), own.path[page]);
    }
  }
  return true;
}

void KvCacheManager::import_prefix(Allocation& own, std::span<const int64_t> tokens,
                                   const HasPage& has, const FillPage& fill) {
  Allocation whole = start();
  whole.salts = own.salts;
  while ((whole.path.size() + 1) * kPageSize < tokens.size())
    whole.path.push_back(last_prefix(whole).find_or_add(next_key(whole, tokens)));
  for (bool is_done = false; !is_done;) {
    const ScopeExit ending([&] { release_pages(whole); });
    const int64_t pages = usable_pages(whole, has);
    is_done = pages * kPageSize <= own.length || hold_or_fill(whole, pages, fill);
  }
  match_prefix(own, tokens);
}

void KvCacheManager::share_prefix(Allocation& own, std::span<const int64_t> tokens) noexcept try {
  for (int64_t page = 0; page < own.length / kPageSize; ++page) {
    if (page == std::ssize(own.path)) {
      own.path.push_back(last_prefix(own).find_or_add(next_key(own, tokens)));
    }
    for (PagePool& pool : pools_) {
      const PageList& list = own.pages[pool.index];
      const bool held = page < list.kept || page >= list.kept + list.dropped;
      if (held) pool.share(list[page], own.path[page]);
    }
  }
} catch (const std::exception&) {
  return;  // sharing only saves time
}

}  // namespace foveal::engine
