#include "kv_cache/prefix_tree.hpp"

#include <utility>

namespace foveal::engine {

Prefix::~Prefix() {
  // A loop, since a long chain of destructors would overflow the stack.
  std::shared_ptr<Prefix> held;
  for (Prefix* node = this; node->parent_; node = held.get()) {
    node->parent_->children_.erase(node->place_);
    held = std::exchange(node->parent_, nullptr);
    if (held.use_count() > 1) break;
  }
}

std::shared_ptr<Prefix> Prefix::find(const Key& key) const {
  const auto found = children_.find(key);
  return found == children_.end() ? nullptr : found->second->shared_from_this();
}

std::shared_ptr<Prefix> Prefix::find_or_add(const Key& key) {
  if (std::shared_ptr<Prefix> known = find(key)) return known;
  auto child = std::make_shared<Prefix>(pages.size());
  child->place_ = children_.emplace(key, child.get()).first;
  child->parent_ = shared_from_this();
  return child;
}

}  // namespace foveal::engine
