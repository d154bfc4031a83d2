#pragma once

#include "runtime/batch.hpp"

namespace foveal::engine {

/// Which of a batch's tokens see each other, where bidirectional spans make that more than
/// causality. Of the cached keys it covers only those in the same page.
class BatchMask {
 public:
  static int64_t first_key(const Batch::Sequence& sequence) {
    return round_down(sequence.cached, kMaskTileKeys);
  }

  void build(const Batch& batch) {
    flags_.clear();
    if (std::ranges::none_of(batch.tokens, &Batch::Token::span_end)) return;
    flags_.resize(batch.size() * kColumns);
    for (const Batch::Sequence& sequence : batch.sequences) {
      // From a row to its key's column.
      const int64_t shift = sequence.cached - first_key(sequence) - sequence.rows.begin;
      for (int64_t row = sequence.rows.begin; row < sequence.rows.end; ++row) {
        std::fill_n(&flags_[row * kColumns], std::max(row + 1, batch.tokens[row].span_end) + shift,
                    1);
      }
    }
  }

  explicit operator bool() const { return !flags_.empty(); }

  void apply(Problem& problem) const {
    static constexpr MaskTile kEveryTile = MaskTile::kMixed;
    if (flags_.empty()) return;
    problem.mask = Rows({flags_.data(), DType::kBool, {1, 1, Batch::kMaxTokens, kColumns}});
    problem.mask_tiles = Rows({&kEveryTile, DType::kUint8, {1, 1, 1, 1}});
  }

 private:
  static constexpr int64_t kColumns = kMaskTileKeys + Batch::kMaxTokens;

  std::vector<uint8_t> flags_;  // [rows, kColumns]
};

}  // namespace foveal::engine
