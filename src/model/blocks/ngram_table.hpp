#pragma once

#include "model/builder.hpp"
#include "runtime/batch.hpp"

namespace foveal::engine {

/// Embeddings of the hashed n-grams that end at each token. The table is a hundred gigabytes, of
/// which a token reads a few rows, so it stays in the file.
class NgramTable {
 public:
  NgramTable(Builder& builder, const std::string& prefix);

  int64_t width() const { return std::ssize(sizes_) * shards_[0].columns; }
  /// [tokens, width]. `host` decodes the rows.
  std::vector<float> embed(const Batch& batch, ModelBackend& host) const;

 private:
  void load_shards(Builder& builder, const std::string& prefix, int64_t columns);
  std::vector<int64_t> rows_of(const Batch& batch) const;

  int64_t end_token_;                     // before which nothing is seen
  std::vector<int64_t> multipliers_;      // for each token of an n-gram, the latest first
  std::vector<int64_t> sizes_, offsets_;  // of each head's rows; those of bigrams come first
  std::vector<StoredMatrix> shards_;
  std::vector<int64_t> first_rows_;  // of each shard, and then the end of the last
};

}  // namespace foveal::engine
