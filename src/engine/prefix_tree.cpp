#include "engine/prefix_tree.hpp"

#include <algorithm>
#include <utility>

namespace foveal {

Prefix::~Prefix() {
  // A loop, since a long chain of destructors would overflow the stack.
  std::shared_ptr<Prefix> held;
  for (Prefix* node = this; node->parent_; node = held.get()) {
    node->parent_->children_.erase(node->place_);
    held = std::exchange(node->parent_, nullptr);
    if (held.use_count() > 1) break;
  }
}

Prefix::Tokens Prefix::first_page(std::span<const int64_t> tokens) {
  Tokens page;
  std::copy_n(tokens.begin(), kPageSize, page.begin());
  return page;
}

std::shared_ptr<Prefix> Prefix::find(std::span<const int64_t> tokens) const {
  const auto found = children_.find(first_page(tokens));
  return found == children_.end() ? nullptr : found->second->shared_from_this();
}

std::shared_ptr<Prefix> Prefix::find_or_add(std::span<const int64_t> tokens) {
  if (std::shared_ptr<Prefix> known = find(tokens)) return known;
  auto child = std::make_shared<Prefix>(pages.size());
  child->place_ = children_.emplace(first_page(tokens), child.get()).first;
  child->parent_ = shared_from_this();
  return child;
}

}  // namespace foveal
