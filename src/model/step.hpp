#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/arithmetic.hpp"
#include "foveal/plan.hpp"

namespace foveal {

/// The tokens of one forward pass: prompt chunks and single tokens of any number of sequences.
struct Step {
  static constexpr int64_t kMaxTokens = 512;
  static constexpr int64_t kMaxOutputs = 128;
  static constexpr int64_t kPageSize = 32;

  /// Adds the `part` of a sequence that lives in `own_pages`. Its last `logits` tokens are outputs.
  void add(std::span<const int64_t> sequence, Range part, std::span<const int64_t> own_pages,
           int64_t logits) {
    for (int64_t position = part.begin; position < part.end; ++position) {
      if (position >= part.end - logits) outputs.push_back(size());
      tokens.push_back(sequence[position]);
      positions.push_back(position);
      slots.push_back(own_pages[position / kPageSize] * kPageSize + position % kPageSize);
    }
    pages.insert(pages.end(), own_pages.begin(), own_pages.begin() + ceil_div(part.end, kPageSize));
    token_indptr.push_back(size());
    page_indptr.push_back(std::ssize(pages));
    last_page_lengths.push_back((part.end - 1) % kPageSize + 1);
  }

  int64_t size() const { return std::ssize(tokens); }

  Batch batch() const {
    return {.query_indptr = Tensor::of(token_indptr),
            .keys = PageTable{Tensor::of(page_indptr), Tensor::of(pages),
                              Tensor::of(last_page_lengths), kPageSize},
            .layout = KvLayout::kHND};
  }

  std::vector<int64_t> tokens, positions, slots;
  std::vector<int64_t> outputs;  // the tokens whose logits are wanted
  std::vector<int64_t> token_indptr{0}, page_indptr{0}, pages, last_page_lengths;
};

}  // namespace foveal
