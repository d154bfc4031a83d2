// The tokens of one forward pass: prompt chunks and decode tokens of any number of sequences.
// It is plain data, and knows nothing of models or devices.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/draws.hpp"
#include "core/model_backend.hpp"

namespace foveal::engine {

/// A sequence's pages in one pool of the KV cache. Those that a window has left behind are dropped
/// from the list, all but the first `kept`, so that its size does not follow the sequence's.
struct PageList {
  std::vector<int64_t> pages;
  int64_t kept = 0;
  int64_t dropped = 0;

  int64_t end() const { return dropped + std::ssize(pages); }
  int64_t operator[](int64_t page) const { return pages[page < kept ? page : page - dropped]; }
  int64_t& operator[](int64_t page) { return pages[page < kept ? page : page - dropped]; }
  int64_t slot(int64_t index) const {
    return (*this)[index / kPageSize] * kPageSize + index % kPageSize;
  }
};

struct Batch {
  static constexpr int64_t kMaxTokens = 512;
  static constexpr int64_t kMaxOutputs = 128;
  static constexpr int64_t kEarlierIds = 4;

  struct Token {
    int64_t id;
    int64_t position;  // for RoPE
    /// The index after an image whose tokens see each other. By then all its keys must be stored.
    int64_t span_end = 0;
    int32_t row = 0, column = 0;  // in an image: M-RoPE adds them to the position
  };
  struct Sequence {
    Range rows;
    int64_t cached;   // tokens before these, which take the slots that follow
    int64_t outputs;  // the last so many rows, whose results are wanted
    std::span<const PageList> pages;
    /// For a branch of a draft tree, the sequence that it leaves. It has the same pages but for the
    /// one that it lies in, which is copied once that sequence is stored. So its keys lie where a
    /// chain's would, and give the same bits.
    int64_t trunk = -1;
    std::array<int64_t, kEarlierIds>
        earlier{};  // the last cached ids, backwards; a branch has none

    Range indices() const { return {cached, cached + rows.size()}; }
  };

  /// Adds a sequence's next tokens. Branches go after all others.
  void add(std::span<const int64_t> ids, int64_t cached, std::span<const PageList> pages,
           int64_t outputs, int64_t trunk = -1) {
    sequences.push_back({{size(), size() + std::ssize(ids)}, cached, outputs, pages, trunk});
    for (int64_t index = 0; index < std::ssize(ids); ++index) {
      tokens.push_back({ids[index], cached + index});
    }
  }

  /// Gives the latest sequence its earlier ids.
  template <class IdAt>
  void recall(const IdAt& id_at) {
    Sequence& latest = sequences.back();
    for (int64_t back = 0; back < std::min(kEarlierIds, latest.cached); ++back) {
      latest.earlier[back] = id_at(latest.cached - 1 - back);
    }
  }

  /// Of a token of the sequence that is in the batch, or not long before.
  int64_t id_at(const Sequence& sequence, int64_t index) const {
    if (index >= sequence.cached) return tokens[sequence.rows.begin + index - sequence.cached].id;
    const Sequence& trunk = sequence.trunk < 0 ? sequence : sequences[sequence.trunk];
    return index >= trunk.cached ? tokens[trunk.rows.begin + index - trunk.cached].id
                                 : trunk.earlier[trunk.cached - 1 - index];
  }

  /// Keeps its memory.
  void clear() {
    sequences.clear();
    tokens.clear();
    embedded.clear();
    embeddings.clear();
    previous.clear();
    draws.rows.clear();
    draws.edits.clear();
  }

  int64_t size() const { return std::ssize(tokens); }
  int64_t outputs() const {
    int64_t count = 0;
    for (const Sequence& sequence : sequences) count += sequence.outputs;
    return count;
  }
  std::span<const Sequence> branches() const {
    return {std::ranges::partition_point(sequences, [](auto& each) { return each.trunk < 0; }),
            sequences.end()};
  }
  int64_t first_branch_row() const {
    return branches().empty() ? size() : branches()[0].rows.begin;
  }

  std::vector<Sequence> sequences;  // best with the longest last
  std::vector<Token> tokens;
  std::vector<Range> embedded;    // rows that take these in place of their ids' embeddings
  std::vector<float> embeddings;  // [rows, ModelSpec::image_width()]
  bool wants_hidden = false;      // the outputs' hidden states, beside their logits
  int64_t vocabulary = 0;         // if not 0, logits may be left out from this token on
  Draws draws;  // if there, for each output, which then gives its token in place of its logits

  /// For a model with a draft head: [sequences but for branches, width], the hidden state before
  /// each.
  std::vector<float> previous;
  bool for_draft_head = false;  // which alone runs, on one token of each sequence
};

}  // namespace foveal::engine
