// One attention problem, described apart from how it lies in memory.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <vector>

#include "foveal/plan.hpp"
#include "support/array.hpp"

namespace foveal::test {

/// [heads][tokens][features]
struct Block {
  Block(int64_t heads, int64_t tokens, int64_t size)
      : heads(heads), tokens(tokens), size(size), values(heads * tokens * size) {}

  std::span<double> at(int64_t head, int64_t token) {
    return std::span(values).subspan((head * tokens + token) * size, size);
  }
  std::span<const double> at(int64_t head, int64_t token) const {
    return std::span(values).subspan((head * tokens + token) * size, size);
  }
  bool operator==(const Block&) const = default;

  int64_t heads, tokens, size;
  std::vector<double> values;
};

struct Sequence {
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t seed = 0;  // of its numbers
  std::optional<int64_t> offset;
  int64_t rotary_query_offset = 0;
  int64_t rotary_key_offset = 0;
};

/// Any rotary features of a latent cache come after the plain ones in q and k.
struct Inputs {
  Block q, k, v;
};

struct Outputs {
  Block out, lse;
  bool operator==(const Outputs&) const = default;
};

enum class Front { kDense, kRagged, kPaged };

struct Scenario {
  std::vector<Sequence> sequences;
  Heads heads{4, 2, 64, 64};
  bool latent = false;  // k is v
  DType q_type = DType::kFloat32;
  DType k_type = DType::kFloat32;
  DType v_type = DType::kFloat32;
  DType out_type = DType::kFloat32;
  double k_scale = 1;
  double v_scale = 1;
  AttentionOptions options;  // offsets come from the sequences
  std::vector<double> slopes;
  std::vector<double> sinks;
  DType mask_type = DType::kBool;
  bool mask_has_heads = false;
  /// What is added to the score of (head, query, key); minus infinity removes the key.
  std::function<double(int64_t, int64_t, int64_t)> mask;
  /// With sparse attention, the size of the lists.
  std::optional<int64_t> listed;
  bool lists_have_heads = false;
  /// Changes the random inputs.
  std::function<void(Inputs&)> edit;

  Front front = Front::kDense;
  Strides strides = Strides::kRowMajor;
  KvLayout layout = KvLayout::kNHD;
  DType index_type = DType::kInt32;
  int64_t page_size = 16;
  int64_t spare_keys = 0;               // of a dense cache, past the longest sequence
  std::vector<int64_t> prefix_lengths;  // of levels that all sequences share
  bool keep_mask_tiles = false;
  Schedule schedule;

  void use(DType dtype) { q_type = k_type = v_type = out_type = dtype; }
  Inputs inputs(const Sequence& sequence) const;
  /// Runs of keys in any order, among padding.
  std::vector<int64_t> list(const Sequence& sequence, int64_t kv_head, int64_t query) const;
};

/// The contract, in float64.
Outputs reference(const Scenario& scenario, const Sequence& sequence);

/// What foveal gives for each sequence. Memory that no sequence owns holds NaN.
std::vector<Outputs> run(const Scenario& scenario);

testing::AssertionResult meets_contract(const Scenario& scenario);

}  // namespace foveal::test
