#pragma once

#include <cstdint>
#include <vector>

#include "engine/drafters/acceptance.hpp"

namespace foveal::engine {

/// A tree of tokens that may come next: a trunk, and leaves that are alternatives to its tokens.
struct Draft {
  struct Token {
    int64_t id = 0;
    int64_t depth = 0;  // tokens of the trunk before it
    Acceptance::Claim claim;
    double probability = 0;  // that it is accepted, after those
  };

  int64_t depth() const { return std::ssize(trunk); }
  double probability() const { return trunk.empty() ? 1 : trunk.back().probability; }
  int64_t rows() const { return verified + std::ssize(branches); }

  /// Keeps its memory.
  void clear() {
    trunk.clear();
    leaves.clear();
    branches.clear();
    verified = 0;
  }

  Acceptance* acceptance = nullptr;  // of its drafter
  std::vector<Token> trunk, leaves;
  // What the step runs: the start of the trunk, and a leaf for each branch of the KV cache.
  int64_t verified = 0;
  std::vector<Token> branches;
};

}  // namespace foveal::engine
