#pragma once

#include <array>
#include <map>
#include <memory>

#include "model/step.hpp"

namespace foveal {

/// A node of the prefix tree: one page of tokens after those of its parent. It lasts for as long as
/// a page, a sequence or a longer prefix holds it, so evicting pages also prunes the tree.
class Prefix : public std::enable_shared_from_this<Prefix> {
 public:
  explicit Prefix(size_t pools) : pages(pools, kNoPage) {}
  Prefix(const Prefix&) = delete;
  Prefix& operator=(const Prefix&) = delete;
  ~Prefix();

  /// Both go by the first page of `tokens`. find() may give null.
  std::shared_ptr<Prefix> find(std::span<const int64_t> tokens) const;
  std::shared_ptr<Prefix> find_or_add(std::span<const int64_t> tokens);

  bool has_children() const { return !children_.empty(); }

  std::vector<int64_t> pages;  // one of each pool, or kNoPage

 private:
  using Tokens = std::array<int32_t, kPageSize>;
  using Children = std::map<Tokens, Prefix*>;

  static Tokens first_page(std::span<const int64_t> tokens);

  Children children_;
  std::shared_ptr<Prefix> parent_;
  Children::iterator place_;  // in the parent
};

}  // namespace foveal
