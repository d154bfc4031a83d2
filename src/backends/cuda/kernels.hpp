// What the host asks of the kernels. Pointers are the device's.
#pragma once

#include "backends/gpu/item.hpp"
#include "core/delta_problem.hpp"

// Graphs are told apart by the bytes of their arguments, so none of those may be padding.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

namespace foveal::cuda {

/// [batch or page, head, token, feature], with strides in bytes. Absent if it has no data.
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int size = 0;  // features
  int64_t strides[4] = {};
  int64_t aligned = 0;  // whether each row is contiguous, and whole aligned pieces of 16 bytes
};

/// Any tensor, with strides in bytes.
struct Strided {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = 0;
  int64_t shape[Tensor::kMaxRank] = {};
  int64_t strides[Tensor::kMaxRank] = {};
};

inline constexpr int kTile = 64;  // keys, and the features of a slice

/// What the warps of a block divide. Over rows, it has 64 of them, and otherwise 16.
enum class Split { kRows, kKeys, kValues };

struct AttentionArguments {
  const gpu::Item* items;     // any with no rows are padding
  const gpu::Query* queries;  // of this pass
  const uint32_t* pages;
  const double* turns;              // per position, of each rotary pair; null if none turns
  const int64_t* rotary_positions;  // of each token
  View q, q_rope, k, k_rope, v;     // a key that is rotated whole is all rotary part
  View mask, tiles, slopes;
  View lists;  // of keys, if an item counts their places
  float* states;
  int64_t item_count, pass, microbatch_query;
  uint32_t page_size;
  int query_heads, group_size, state_size;
  float scale, cap;
  DType element;  // in which the products are made
  Split split;
  int16_t interleaved;
  int16_t stages;         // of the ring of slices, which run_attention() chooses
  int has_regular_tiles;  // none lies in two pages, and keys and values are aligned and laid out
                          // alike
};
void run_attention(const AttentionArguments& arguments, void* stream);

/// The usual case of many rows, which has a kernel of its own.
bool is_plain_prefill(const AttentionArguments& arguments);
void run_prefill(const AttentionArguments& arguments, void* stream);

struct FinishArguments {
  const gpu::Query* queries;  // [pass][token]
  const float* states;
  View sinks, out, lse;
  int64_t tokens, microbatch_queries;
  int passes, query_heads, state_size;
  float scale;
};
void run_finish(const FinishArguments& arguments, void* stream);

/// Some tokens of a Selection.
struct SelectArguments {
  const gpu::Candidates* tokens;
  const uint32_t* pages;
  View q, k, weights, out;
  uint32_t* scores;  // [tokens, stride], as integers in the same order
  int64_t token_count, stride;
  uint32_t page_size;
  int heads, count, ratio;
};
void run_select(const SelectArguments& arguments, void* stream);

/// to = from * factor or, with a cap, cap * tanh(that / cap).
struct ConvertArguments {
  Strided from, to;
  int64_t elements;
  float factor, cap;
};
void run_convert(const ConvertArguments& arguments, void* stream);

struct AppendArguments {
  View source, cache;
  const int64_t* slots;
  int64_t tokens, heads, page_size;
  double factor;
};
void run_append(const AppendArguments& arguments, void* stream);

struct ClassifyArguments {
  Strided mask, tiles;
  int64_t tile_count;
};
void run_classify(const ClassifyArguments& arguments, void* stream);

struct StridedState {
  Strided out, lse;
};
struct MergeArguments {
  const StridedState* states;
  StridedState result;
  int64_t count, rows;
};
void run_merge(const MergeArguments& arguments, void* stream);

/// One round of a DeltaProblem.
struct DeltaArguments {
  const DeltaJob* jobs;
  float* records;
  View q, k, v, out, log_decay, beta, states, logs;
  const float* gates;
  int job_count, longest, heads, key_heads;
  float scale;
  int8_t normalizes, tiled, only_adds, chunked;
};
void run_delta(const DeltaArguments& arguments, void* stream);

/// Sends whole words as the arguments of kernels. Unlike a copy from the host, that never waits,
/// and a graph that captures it keeps the words.
void send_words(const void* host, int64_t bytes, void* device, void* stream);

}  // namespace foveal::cuda

#pragma GCC diagnostic pop
