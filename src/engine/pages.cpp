#include "engine/pages.hpp"

namespace foveal {

PageStore::PageStore(std::span<const Footprint::Pool> shapes, std::span<const int64_t> sizes)
    : root(std::make_shared<Prefix>(shapes.size())) {
  for (size_t pool = 0; pool < shapes.size(); ++pool) {
    pools.emplace_back(pool, shapes[pool], sizes[pool]);
  }
}

int64_t Pages::kept_pages(size_t pool) const {
  return ceil_div(store_.pools[pool].shape.keep, kPageSize);
}

int64_t Pages::first_seen(size_t pool, int64_t position) const {
  return std::max(kept_pages(pool), (position - store_.pools[pool].shape.window + 1) / kPageSize);
}

bool Pages::could_reach(int64_t length) const {
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    const int64_t gone = std::max<int64_t>(first_held_[pool] - kept_pages(pool), 0);
    const int64_t held = std::ssize(lists_[pool]) - gone;
    if (held + store_.pools[pool].available() < store_.pools[pool].shape.pages(length))
      return false;
  }
  return true;
}

int64_t Pages::reserve(int64_t wanted) {
  int64_t pages = ceil_div(length_ + wanted, kPageSize);
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    pages = std::min(pages, std::ssize(lists_[pool]) + store_.pools[pool].available());
  }
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    while (std::ssize(lists_[pool]) < pages) {
      int64_t& number = lists_[pool].emplace_back(kNoPage);
      number = store_.pools[pool].take();
    }
  }
  return std::min(wanted, pages * kPageSize - length_);
}

void Pages::advance(int64_t tokens) noexcept {
  length_ += tokens;
  slide(kMaxPosition);
}

void Pages::slide(int64_t slack) noexcept {
  const int64_t known = std::ssize(path_);
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    const int64_t end =
        std::min(first_seen(pool, length_ - std::min(slack, store_.pools[pool].shape.slack)),
                 std::ssize(lists_[pool]));
    for (int64_t page = std::max(first_held_[pool], kept_pages(pool)); page < end; ++page) {
      const int64_t number = std::exchange(lists_[pool][page], kNoPage);
      // Where this sequence left an earlier one, others are likely to leave it too.
      if (page < known && page >= first_seen(pool, known * kPageSize)) {
        store_.pools[pool].share(number, path_[page]);
      }
      store_.pools[pool].release(number);
      first_held_[pool] = page + 1;
    }
  }
}

void Pages::release_pages() noexcept {
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    // The last first, so that they are also evicted first.
    for (; !lists_[pool].empty(); lists_[pool].pop_back()) {
      if (lists_[pool].back() != kNoPage) store_.pools[pool].release(lists_[pool].back());
    }
    first_held_[pool] = 0;
  }
  length_ = 0;
}

void Pages::clear() noexcept {
  release_pages();
  path_.clear();
}

/// The most pages of the path after which a token would find all the pages that it sees.
int64_t Pages::usable_pages() const {
  std::vector<int64_t> last_missing(lists_.size(), -1);
  int64_t usable = 0;
  for (int64_t page = 0; page < std::ssize(path_); ++page) {
    bool whole = true;
    for (size_t pool = 0; pool < lists_.size(); ++pool) {
      if (path_[page]->pages[pool] == kNoPage) {
        if (page < kept_pages(pool)) return usable;
        last_missing[pool] = page;
      }
      whole = whole && last_missing[pool] < first_seen(pool, (page + 1) * kPageSize);
    }
    if (whole) usable = page + 1;
  }
  return usable;
}

void Pages::adopt(std::span<const int64_t> tokens) {
  while ((path_.size() + 1) * kPageSize < tokens.size()) {
    std::shared_ptr<Prefix> next = last_prefix().find(tokens.subspan(path_.size() * kPageSize));
    if (!next) break;
    path_.push_back(std::move(next));
  }
  const int64_t pages = usable_pages();
  if (pages * kPageSize <= length_) return;

  release_pages();
  for (size_t pool = 0; pool < lists_.size(); ++pool) {
    lists_[pool].assign(pages, kNoPage);
    const int64_t first = first_seen(pool, pages * kPageSize);
    first_held_[pool] = std::min(first, pages);
    for (int64_t page = 0; page < pages; ++page) {
      if (page >= kept_pages(pool) && page < first) continue;
      lists_[pool][page] = path_[page]->pages[pool];
      store_.pools[pool].hold(lists_[pool][page]);
    }
  }
  length_ = pages * kPageSize;
}

void Pages::share(std::span<const int64_t> tokens) noexcept try {
  for (size_t page = 0; page < static_cast<size_t>(length_ / kPageSize); ++page) {
    if (page == path_.size()) {
      path_.push_back(last_prefix().find_or_add(tokens.subspan(page * kPageSize)));
    }
    for (size_t pool = 0; pool < lists_.size(); ++pool) {
      if (lists_[pool][page] != kNoPage) store_.pools[pool].share(lists_[pool][page], path_[page]);
    }
  }
} catch (const std::bad_alloc&) {
  return;  // sharing only saves time
}

}  // namespace foveal
