// What the host asks of the kernels of models. Pointers are the device's.
#pragma once

#include "backends/cuda/kernels.hpp"
#include "backends/gpu/epilogue.hpp"
#include "core/draws.hpp"

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

namespace foveal::cuda {

/// A NormGateAdd of rows [1, head, token, feature], which may also rotate them. Features that only
/// `to` has become zeros.
struct MoveArguments {
  View from, to, gate;
  const int64_t *gather, *scatter;  // the token of either side, if not in order
  const float *gain, *bias;
  const float* rotations;  // [tokens, rotary_size]
  int tokens, heads, rotary_size, interleaved;
  float epsilon, factor, kept, least, most;
  NormGateAdd::Activation activation;
};
/// Moves that share a launch. Those that are left over have no tokens.
struct MovesArguments {
  static constexpr int kMost = 4;
  MoveArguments moves[kMost];
};
void run_moves(const MovesArguments& arguments, void* stream);

/// As Convolution, in rows [1, 1, row, channel].
struct ConvolveArguments {
  View x, weights, recent, tails, out;
  const int32_t* links;
  int tokens;
  int16_t taps, silu;
};
void run_convolve(const ConvolveArguments& arguments, void* stream);

/// As Pooling, in rows [1, 1, row, feature].
struct PoolArguments {
  View rows, out;
  const int32_t* links;
  int64_t entries;
  int taps, gate_rows;
};
void run_pool(const PoolArguments& arguments, void* stream);

/// As StreamBalance.
struct BalanceArguments {
  View logits, out;
  const float* affine;
  int64_t tokens;
  int iterations;
  float epsilon;
};
void run_balance(const BalanceArguments& arguments, void* stream);

/// As StreamMix, in rows [1, stream, token, feature].
struct StreamArguments {
  View streams, weights, added, out;
  int64_t tokens, rows;
};
void run_streams(const StreamArguments& arguments, void* stream);

struct CopyArguments {
  const uint32_t* from;
  uint32_t* to;
  int64_t words;
};
void run_copy(const CopyArguments& arguments, void* stream);

/// As gpu/weight_layout.hpp describes it, with plain formats in whole rows.
struct Matrix {
  const uint32_t* codes;
  const float* biases;
  const uint32_t* headers;
  const uint32_t* grid;              // if the format has one
  uint64_t low_levels, high_levels;  // both 0 unless the format has a table
  Format format;
  int outputs, units, bits, zero;
  int block_pieces, blocks, header_words, groups, offsets;
  float factor;  // of the sums
  foveal::Grid::Signs grid_signs;
  int high_bits;  // of an index into the grid
  float grid_step;
};

struct EmbedArguments {
  Matrix matrix;
  const int64_t* tokens;
  View out;
  int count;
  float scale;
};
void run_embed(const EmbedArguments& arguments, void* stream);

struct Choice {
  int expert;
  float weight;
};

/// Some rows that go through the weights of one member: a head, or an expert.
struct Job {
  int member, first_row, rows;
};
inline constexpr int kDirectRows = 4;  // in a job
inline constexpr int kTiledRows = 64;

/// x and out are [1, member, row, feature]. x is aligned, and padded with zeros to whole units.
struct GemmArguments {
  Matrix matrix;
  const Matrix* members;  // if there are several
  View x, out;
  // If routed, rows are choices of experts. Jobs then count in `order`, which sorts them by expert.
  const Job* jobs;
  const int* order;
  int choices_per_input;
  int rows, job_count;
  gpu::Epilogue epilogue;
  float slope, limit, shift;
  int mixed;  // some member has another format than `matrix`
};
/// In the type of x: on tensor cores, unless that is float32.
void run_tiled_gemm(const GemmArguments& arguments, void* stream);
/// Likewise, for the commonest block formats. Gives whether it is one of those.
bool run_quantized_gemm(const GemmArguments& arguments, void* stream);
/// For sums that are already made, which x holds.
void run_epilogue(const GemmArguments& arguments, void* stream);

/// Projections of one x, which is float32, by weights of one format. Bound by reading those.
struct GemvArguments {
  static constexpr int kMostParts = 3;
  GemmArguments parts[kMostParts];
  const float* gain;  // of an RMSNorm of x, if it has one
  float epsilon;
  int part_count;
  int gated;      // the second part's epilogue reads the first's result
  int most_rows;  // of a job
};
void run_gemv(const GemvArguments& arguments, void* stream);

/// sums [rows, outputs] = x [rows, inputs] weights [outputs, inputs]^T, all row-major.
struct DenseArguments {
  void* library;  // from open_dense_library()
  const void *x, *weights;
  float* sums;
  void* workspace;
  int rows, inputs, outputs;
  DType dtype;
};
inline constexpr int64_t kDenseWorkspaceBytes = 32 << 20;
std::shared_ptr<void> open_dense_library();
void run_dense(const DenseArguments& arguments, void* stream);

inline constexpr int kMostExperts = 1024;  // whose ranks fit in shared memory

/// Chooses each token's experts, as Routing says.
struct RouteArguments {
  View logits;
  const float *bias, *expert_scales;
  const int32_t* fixed;
  Choice* choices;  // [tokens, chosen]
  int64_t tokens;
  int chosen, groups, kept_groups, scoring, normalized;
  float scale;
};
void run_route(const RouteArguments& arguments, void* stream);

/// Sorts choices by expert, and cuts each expert's into jobs. Jobs that are left over have no rows.
struct GroupArguments {
  const Choice* choices;
  int* order;
  Job* jobs;
  int experts, choice_count, job_count, job_rows;
};
void run_group(const GroupArguments& arguments, void* stream);

/// out += the weighted results of each token's choices.
struct MixArguments {
  const Choice* choices;
  View results, out;
  int tokens, chosen;
};
void run_mix(const MixArguments& arguments, void* stream);

/// Some logits of a row, in short.
struct LogitChunk {
  float top;     // infinite if any is NaN
  float weight;  // of all, beside that of the top
  int likeliest, drawn;
};

/// As TokenDrawer::draw_tokens.
struct DrawArguments {
  const Draw* draws;
  const LogitEdit* edits;
  float* logits;
  LogitChunk* chunks;  // scratch, [rows, chunk_count]
  float* out;
  int rows, vocabulary, chunk_count;
  float cap;
};
void run_draw(const DrawArguments& arguments, void* stream);

}  // namespace foveal::cuda

#pragma GCC diagnostic pop
