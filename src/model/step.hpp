#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/model_backend.hpp"

namespace foveal {

/// Layers with one window share page numbers. A sequence has a list of them for each such pool,
/// by position, with kNoPage where it has let one go.
using PageLists = std::vector<std::vector<int64_t>>;
inline constexpr int64_t kNoPage = -1;

/// A token sees the first `keep` tokens, and the latest `size - keep`.
struct Ring {
  int64_t size = kMaxPosition;
  int64_t keep = 0;
};

/// The tokens of one forward pass: prompt chunks and single tokens of any number of sequences.
struct Step {
  static constexpr int64_t kMaxTokens = 512;
  static constexpr int64_t kMaxOutputs = 128;

  struct Part {
    int64_t first_token;  // in the step
    Range positions;
    const PageLists* pages;

    int64_t slot(size_t pool, int64_t position) const {
      return (*pages)[pool][position / kPageSize] * kPageSize + position % kPageSize;
    }
  };

  /// Adds tokens of a sequence from `position` on. The last `logits` of them are outputs.
  void add(std::span<const int64_t> more, int64_t position, const PageLists& pages,
           int64_t logits) {
    parts.push_back({size(), {position, position + std::ssize(more)}, &pages});
    tokens.insert(tokens.end(), more.begin(), more.end());
    for (int64_t token = size() - logits; token < size(); ++token) outputs.push_back(token);
  }

  /// Becomes the tokens of `whole` whose logits are wanted.
  void keep_outputs_of(const Step& whole) {
    clear();
    auto next = whole.outputs.begin();
    for (const Part& part : whole.parts) {
      const int64_t end = part.first_token + part.positions.size();
      int64_t count = 0;
      for (; next != whole.outputs.end() && *next < end; ++next) ++count;
      if (count == 0) continue;
      add(std::span(whole.tokens).subspan(end - count, count), part.positions.end - count,
          *part.pages, count);
    }
  }

  /// Keeps its memory.
  void clear() {
    parts.clear();
    tokens.clear();
    outputs.clear();
  }

  int64_t size() const { return std::ssize(tokens); }

  std::vector<Part> parts;  // best with the longest last
  std::vector<int64_t> tokens;
  std::vector<int64_t> outputs;  // the tokens whose logits are wanted
};

}  // namespace foveal
