#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "runtime/batch.hpp"

namespace foveal::engine {

inline constexpr int64_t kNoPage = -1;

/// A node of the prefix cache: one page of tokens after those of its parent. It lasts for as long
/// as a page, a sequence or a longer prefix holds it, so evicting pages also prunes the tree.
class Prefix : public std::enable_shared_from_this<Prefix> {
 public:
  struct Key {
    std::array<int32_t, kPageSize> tokens;
    std::vector<std::pair<int64_t, std::string>> salts;

    auto operator<=>(const Key&) const = default;
  };

  explicit Prefix(size_t pools) : pages(pools, kNoPage) {}
  Prefix(const Prefix&) = delete;
  Prefix& operator=(const Prefix&) = delete;
  ~Prefix();

  std::shared_ptr<Prefix> find(const Key& key) const;  // or null
  std::shared_ptr<Prefix> find_or_add(const Key& key);

  std::vector<int64_t> pages;  // one of each pool, or kNoPage

 private:
  using Children = std::map<Key, Prefix*>;

  Children children_;
  std::shared_ptr<Prefix> parent_;
  Children::iterator place_;  // in the parent
};

}  // namespace foveal::engine
