#include "engine/ranks.hpp"

#include "core/interrupt.hpp"

namespace foveal::engine {

Executor::Outputs Relay::lead(Executor& executor, const Batch& batch, Profile* profile) {
  if (broken_) fail(ErrorCode::kUnavailable, "the ranks are out of step, since one has failed");
  InterruptScope::throw_if_requested();
  const InterruptScope deaf([]() noexcept { return false; });
  write(batch);
  try {
    record(profile, {"send the batch"}, [&] { cluster_.broadcast(words_); });
    return executor.run(batch, profile);
  } catch (const std::exception& error) {
    broken_ = true;
    fail(ErrorCode::kUnavailable, "a step across the ranks failed: ", error.what());
  }
}

void Relay::follow(Executor& executor) {
  Batch batch;
  std::vector<std::vector<PageList>> pages;
  for (cluster_.broadcast(words_); !words_.empty(); cluster_.broadcast(words_)) {
    read(batch, pages);
    executor.run(batch);
  }
}

void Relay::dismiss(Cluster& cluster) {
  std::vector<int64_t> nothing;
  cluster.broadcast(nothing);
}

void Relay::write(const Batch& batch) {
  const auto put = [&]<class Item>(const std::vector<Item>& list) {
    const size_t first = words_.size() + 1;
    words_.push_back(std::ssize(list));
    words_.resize(first + ceil_div(list.size() * sizeof(Item), 8));
    std::ranges::copy(std::as_bytes(std::span(list)),
                      reinterpret_cast<std::byte*>(words_.data() + first));
  };
  words_.assign(1, std::ssize(batch.sequences));
  words_.push_back(batch.for_draft_head ? 1 : 0);
  put(batch.previous);
  put(batch.tokens);
  put(batch.embedded);
  put(batch.embeddings);
  for (const auto& [rows, cached, outputs, pages, trunk, earlier] : batch.sequences) {
    words_.insert(words_.end(), {rows.begin, rows.end, cached, outputs, std::ssize(pages), trunk});
    words_.insert(words_.end(), earlier.begin(), earlier.end());
    for (const PageList& list : pages) {
      words_.insert(words_.end(), {list.kept, list.dropped});
      put(list.pages);
    }
  }
}

void Relay::read(Batch& batch, std::vector<std::vector<PageList>>& pages) const {
  const int64_t* next = words_.data();
  const auto get = [&]<class Item>(std::vector<Item>& list) {
    list.resize(*next++);
    const std::span bytes = std::as_writable_bytes(std::span(list));
    std::copy_n(reinterpret_cast<const std::byte*>(next), bytes.size(), bytes.begin());
    next += ceil_div(std::ssize(bytes), 8);
  };
  pages.resize(*next++);
  batch.for_draft_head = *next++ != 0;
  get(batch.previous);
  get(batch.tokens);
  get(batch.embedded);
  get(batch.embeddings);
  batch.sequences.clear();
  for (std::vector<PageList>& own : pages) {
    own.resize(next[4]);
    batch.sequences.push_back({{next[0], next[1]}, next[2], next[3], own, next[5]});
    std::copy_n(next + 6, Batch::kEarlierIds, batch.sequences.back().earlier.begin());
    next += 6 + Batch::kEarlierIds;
    for (PageList& list : own) {
      list.kept = *next++;
      list.dropped = *next++;
      get(list.pages);
    }
  }
}

}  // namespace foveal::engine
