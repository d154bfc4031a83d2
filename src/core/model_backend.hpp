// The ops that models are written in. Activations are float32, with contiguous features.
//
// Every op gives a token the same bits whatever other tokens are in the step; on a GPU, only if the
// backend was made deterministic.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/attention_backend.hpp"
#include "core/cluster.hpp"
#include "formats/stored_matrix.hpp"

namespace foveal {

/// Tokens in a page of the engine's KV cache.
inline constexpr int64_t kPageSize = 64;

/// RMSNorm or, with a bias, LayerNorm. One with no gain leaves its input as it is.
struct Norm {
  Array gain;
  float epsilon = 0;
  Array bias;

  explicit operator bool() const { return bool{gain}; }
};

/// That values are clamped to.
struct Bounds {
  float least = -INFINITY;
  float most = INFINITY;

  explicit operator bool() const { return least != -INFINITY || most != INFINITY; }
};

struct Projection {
  StoredMatrix matrix;
  Format format = Format::kFloat32;  // to keep it in: its own, or one to quantize a plain one to
  std::optional<Row> bias;
  Bounds input_bounds, output_bounds;  // which are no part of a backend's GEMM
};

/// How the outputs of projections of the same input join. One alone is only activated.
struct Gate {
  enum Kind {
    kNone,  // one after another
    kSilu,  // silu(first) * second
    kGelu,  // likewise, with the tanh approximation of GELU
    kExactGelu,
    kClampedSilu  // first * sigmoid(slope * first) * (second + shift), after clamping to the limit
  };

  Kind kind = kNone;
  float slope = 1;
  float limit = 0;
  float shift = 0;
};

enum class Residence {
  kCopied,
  kLocked,  // copied to memory that is never swapped out
  kMapped,  // read from the checkpoint at each use
};

struct WeightsSummary {
  Format format = Format::kFloat32;  // of the first projection
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t parameters = 0;
  int64_t bytes = 0;  // in the backend's layout
};

template <class BytesOf>
WeightsSummary summary_of(std::span<const Projection> parts, Gate gate, const BytesOf& bytes_of) {
  WeightsSummary summary{.format = parts[0].format, .inputs = parts[0].matrix.columns};
  for (const Projection& part : parts) {
    summary.outputs = part.matrix.rows + (gate.kind == Gate::kNone ? summary.outputs : 0);
    summary.parameters += part.matrix.rows * part.matrix.columns;
    summary.bytes += bytes_of(part);
  }
  return summary;
}

/// Projections in the layout that their backend multiplies fastest.
struct Weights : WeightsSummary {
  explicit Weights(const WeightsSummary& summary) : WeightsSummary(summary) {}
  virtual ~Weights() = default;

  int64_t first_output = 0;  // of a rank's share of the vocabulary
};
using WeightsList = std::vector<std::shared_ptr<Weights>>;

/// How a token's logits over the experts of a MoE choose some, and give them weights.
struct Routing {
  enum Scoring { kSoftmax, kSigmoid, kRootSoftplus };

  int64_t chosen = 1;
  Scoring scoring = kSoftmax;
  Array bias;  // added to the scores for choosing, but not for the weights
  int64_t groups = 1;
  int64_t kept_groups = 1;  // by their best score or, with a bias, the sum of their best two
  bool normalized = false;  // the chosen weights sum to 1 before they are scaled
  float scale = 1;
  Array expert_scales;  // and then each by its expert's, if there are any
  Array fixed;  // int32 [tokens, chosen]: if there, it chooses, and the scores only give weights
};

struct Experts {
  Routing routing;
  Rank rank;  // which has only those that are dealt to it; the others add nothing here
  WeightsList gate_and_up;
  WeightsList down;
};

/// With GQA, query heads share KV heads. A key has one or two parts, of head_size and rope_size.
/// A latent's value is its first part.
struct KvCacheShape {
  Heads heads;
  DType dtype = DType::kFloat32;
  bool latent = false;  // as MLA's
  /// Each key lies in one piece, as sparse attention needs, on the CPU too. Only such a cache may
  /// have pages of another size.
  bool in_rows = false;
  int64_t page_size = kPageSize;
};

/// The pages of one layer, in the layout that the backend's dot instructions want.
struct KvCache : KvCacheShape {
  Array pages;
};

/// Projections that are normalized and rotated on their way into attention.
struct HeadPart {
  Tensor x;  // [tokens, heads, size]
  const Norm* norm = nullptr;
  /// [tokens, size], for the first so many features: the cosine of each pair, then the sines.
  const Tensor* rotations = nullptr;
  bool interleaved = false;  // pairs are (2d, 2d + 1) rather than (d, d + size / 2)
};
using HeadParts = std::array<HeadPart, 2>;

/// out = kept * out + clamp(factor * norm(x) * activation(gate)), for each head of each token.
/// Tensors are [tokens, heads, size] or [tokens, size], and none overlaps out.
struct NormGateAdd {
  /// The last is the sigmoid of the signed square root.
  enum Activation { kUngated, kSigmoid, kSilu, kGelu, kLinear, kRootSigmoid };

  Tensor x;
  const Norm* norm = nullptr;
  const Tensor* rows = nullptr;  // of x, if not all
  Activation activation = kUngated;
  Tensor gate;  // may have one feature for all
  float factor = 1;
  float kept = 0;  // with 0, out is not read
  Bounds bounds;
};

/// out = bias + the sum over the taps of weights times inputs, for each channel alone.
struct Convolution {
  enum Source { kZeros, kStep, kRecent, kTails };
  static constexpr int64_t kMostTaps = 8;

  Tensor x;        // [tokens, channels]
  Tensor weights;  // [taps + 1, channels], with the biases last
  /// Int32 [tokens, taps + 2]. First the input of each tap, as 4 * row + source. Then where the
  /// token's own goes in `recent`, and where all but the first go in `tails`, or -1 for nowhere.
  Tensor links;
  Tensor recent, tails;  // [rows, channels]
  Tensor out;
  bool silu = true;  // of the result
};

/// out = the mean of some rows or, with gates, for each feature alone, their sum as weighted by the
/// softmax of their gates.
struct Pooling {
  Tensor rows;            // [rows, size]
  Tensor links;           // as Convolution's: each tap is of `recent`, or is left out
  int64_t gate_rows = 0;  // from a row to that of its gates
  Tensor out;             // [at least as many as the links, size]
};

/// The weights of manifold-constrained hyper-connections (mHC) among S residual streams.
struct StreamBalance {
  static constexpr int64_t kMostStreams = 8;

  Tensor logits;  // [tokens, S for reading + S for writing + S * S for mixing], or only the first
  Tensor affine;  // [2, as many]: what each logit is multiplied by, and what is then added
  int64_t iterations = 1;  // of Sinkhorn's, which make the mixing doubly stochastic
  float epsilon = 0;
  Tensor out;  // [tokens, S + 1, S + 1]: a row of StreamMix for the block's input, and then S more
};

/// out[j] = the sum over i of weights[j][i] * streams[i], plus any `added` times weights[j][S].
struct StreamMix {
  Tensor streams;  // [tokens, S, size]
  Tensor weights;  // [tokens, rows, S + 1]
  Tensor added;    // [tokens, size]; if there, out is the streams themselves
  Tensor out;      // [tokens, rows, size]
};

/// What a device has room for.
struct Capacity {
  int64_t free_bytes = 0;
  int64_t usual_cache_bytes = INT64_MAX;  // bounds the default, where memory is committed at once
  int64_t layer_cache_bytes = INT64_MAX;  // the most that one layer's pages can take
  bool maps_weights = false;
  bool commits_lazily = false;  // reserve() takes no memory
};

/// One device's queue. Arguments arrive checked. One thread at a time may use it.
class ModelBackend {
 public:
  virtual ~ModelBackend() = default;

  virtual std::string name() const = 0;
  virtual Array allocate(DType dtype, std::initializer_list<int64_t> shape) = 0;
  /// For an array that is seldom used whole. Where the device can, it takes only addresses.
  virtual Array reserve(DType dtype, std::initializer_list<int64_t> shape) {
    return allocate(dtype, shape);
  }
  /// Makes its first so many bytes usable.
  virtual void commit(const Array& /*reserved*/, int64_t /*bytes*/) {}
  virtual Capacity capacity() const = 0;
  /// Copies a host tensor to one of the same shape and type. Within a step, it must come before any
  /// op that uses `out`.
  virtual void write(const Tensor& host, const Tensor& out) = 0;
  /// Within the device, between contiguous tensors of the same size.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;
  /// Waits for the queue. The values last until the next op.
  virtual std::span<float> read(const Tensor& tensor) = 0;
  /// The ops of one step go between these two.
  virtual void begin_step() = 0;
  virtual void end_step() noexcept = 0;

  /// Whether it multiplies such weights faster as Format::kInt16.
  virtual bool prefers_int16(Format /*stored*/) const { return false; }
  virtual WeightsSummary summarize(std::span<const Projection> parts, Gate gate) const = 0;
  virtual std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate,
                                        Residence residence) = 0;

  /// out[i] = scale * the weights of output tokens[i], so that a tied embedding is stored once.
  /// A token that is another rank's gives zeros.
  virtual void embed(const Weights& table, const Tensor& tokens, float scale,
                     const Tensor& out) = 0;
  virtual void norm_gate_add(const NormGateAdd& how, const Tensor& out) = 0;
  /// Pairs stay where they are.
  virtual void rotate(const HeadPart& part, const Tensor& out) = 0;
  /// out[token][i] = x[token][order[i]]
  virtual void gather_features(const Tensor& x, const Tensor& order, const Tensor& out) = 0;
  /// GEMM, or GEMV for one token: out = norm(x) W or, if W has no gate, out += norm(x) W.
  /// If W has one part, out may have only its first outputs, a multiple of 64.
  virtual void project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
                       bool add) = 0;
  /// x and out are [tokens, heads, features], and each head has weights of its own.
  virtual void project_heads(const Tensor& x, std::span<const std::shared_ptr<Weights>> weights,
                             const Tensor& out) = 0;
  /// out += the weighted outputs of the experts that `logits` [tokens, experts] choose.
  virtual void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                           const Tensor& out) = 0;

  virtual int64_t page_bytes(const KvCacheShape& shape) const = 0;
  virtual Tiling tiling(const KvCacheShape& shape) const = 0;
  /// A slot is page * page_size + place. A page is filled in order, and may be refilled from any
  /// place on. A latent cache takes no `values`.
  virtual void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
                     const KvCache& cache) = 0;
  /// The keys of a cache of one head: out is [slots, head_size + rope_size].
  virtual void load_keys(const KvCache& cache, const Tensor& slots, const Tensor& out) = 0;
  /// A request's page for position p is pages[first_page + p / page_size], and its queries take
  /// the rotations from first_token on. `problem` has the outputs, and any sinks, mask and lists.
  virtual void attend(const Plan& plan, const Problem& problem, const HeadParts& queries,
                      const KvCache& cache) = 0;
  /// Over a cache in rows. `selection` has the output, and any weights.
  virtual void select_keys(const Plan& plan, const Selection& selection, const HeadPart& queries,
                           const KvCache& cache) = 0;

  virtual void pool_rows(const Pooling& pooling) = 0;
  virtual void balance_streams(const StreamBalance& balance) = 0;
  virtual void mix_streams(const StreamMix& mix) = 0;
  virtual void convolve(const Convolution& convolution) = 0;
  virtual void apply_delta_rule(const DeltaProblem& problem) = 0;
};

}  // namespace foveal
