// A model as its checkpoint describes it: a list of blocks, whose matrices are still in the file.
// Once built it never changes, and it knows no device.
#pragma once

#include <functional>

#include "core/model_backend.hpp"
#include "model/rope.hpp"

namespace foveal::engine {

class Placer;
struct Forward;
struct SelfAttention;

/// As Norm. One with no gain is absent.
struct NormSpec {
  std::vector<float> gain;
  float epsilon = 0;
  std::vector<float> bias;

  explicit operator bool() const { return !gain.empty(); }
};

/// Projections of the same input, which are one GEMM.
struct Linear {
  Linear() = default;
  Linear(const Projection& part) : parts{part} {}
  Linear(std::vector<Projection> parts, Gate gate) : parts(std::move(parts)), gate(gate) {}

  int64_t inputs() const { return parts[0].matrix.columns; }
  int64_t outputs() const { return parts[0].matrix.rows; }  // of the first
  /// Its inputs can be split only at multiples of this.
  int64_t block() const {
    return std::max<int64_t>(traits_of(parts[0].format).block, parts[0].matrix.block());
  }

  std::vector<Projection> parts;
  Gate gate;
  bool transposed = false;  // it multiplies along the stored matrix's other axis
};

/// All that can differ between layers of attention, apart from their weights.
struct AttentionSpec {
  Heads heads;
  Rope rope;
  double scale = 1;
  float softcap = 0;
  int64_t window = kMaxPosition;  // keys that a token sees, with its own
  bool latent = false;
  bool bidirectional = false;  // it sees as many later keys as earlier ones
  bool sees_spans = false;     // the tokens of an image all see each other
  // In draft heads.
  int64_t first_key = 0;
  bool sees_itself = true;
  // In sparse attention, whose caches are in rows.
  bool in_rows = false;
  int64_t listed = 0;           // if not 0, a token sees only the keys in a list of this size
  int64_t ratio = 1;            // tokens that a key stands for: it is stored with the last
  bool rotated_values = false;  // so the output is turned back by the query's position
  std::optional<DType> dtype;   // if not the cache's usual one

  /// Whether it could attend to the keys of a layer with that spec.
  bool can_read(const AttentionSpec& owner) const {
    return heads.kv_heads == owner.heads.kv_heads && heads.head_size == owner.heads.head_size &&
           window == owner.window;
  }
  bool operator==(const AttentionSpec&) const = default;
};

/// A block on its backend: out = f(x) or, with `add`, out += f(x). The two may be the same.
using Layer = std::function<void(Forward& forward, const Tensor& x, const Tensor& out, bool add)>;

/// residual = scale * (residual + output_norm(f(norm(residual)))), with a scale only after a norm.
struct Block {
  /// Whether a token's way through it depends on other tokens, or matters to them.
  enum class Reach { kOwnToken, kReadsCache, kWritesCache };

  /// Where a model may be cut between two devices.
  struct Ties {
    bool begins_layer = false;
    bool reads_previous = false;         // the lists of keys that the layer before has left
    const Block* cache_owner = nullptr;  // if that is another block
  };

  virtual ~Block() = default;

  virtual Reach reach() const { return Reach::kOwnToken; }
  virtual Ties ties() const { return {.begins_layer = reach() != Reach::kOwnToken}; }
  /// Whether each rank's layer gives only a term of f.
  virtual bool is_sharded() const { return true; }
  /// Gives f with its norm. The layer may refer to the block.
  virtual Layer place(Placer& placer) const = 0;

  NormSpec norm, output_norm;
  float scale = 1;
};

/// Predicts the token after next (MTP), from a token and the hidden state before it:
/// its first residual is input([embedding_norm(embedding), hidden_norm(hidden state)]).
struct DraftHead {
  NormSpec embedding_norm, hidden_norm;
  Linear input;
  std::vector<std::unique_ptr<const Block>> blocks;
  NormSpec final_norm;
  std::optional<Linear> head;    // unless it is the model's
  std::optional<Linear> output;  // gives the next hidden state, if its own is of another width
  /// In its first block, and in the model's pages. Otherwise it reads the model's keys.
  bool has_cache = false;
};

inline constexpr int64_t kMaxDeepStack = 16;

/// How a language model takes the tokens of an image.
struct ImageInputs {
  bool are_spans = false;            // in some layers
  bool have_grid_positions = false;  // for M-RoPE: the next token follows the longer side
  int64_t deep_stack = 0;            // further embeddings, which are added after the first layers
  std::optional<int64_t> token_id;   // by which they are looked up in any other table
};

struct ModelSpec {
  int64_t width() const { return embedding.inputs(); }
  int64_t vocabulary() const { return embedding.outputs(); }
  int64_t image_width() const { return (1 + images.deep_stack) * width(); }

  int64_t context = 0;
  Linear embedding;
  float embedding_scale = 1;
  int64_t streams = 1;  // of the residual, side by side, which all begin as the embedding
  std::vector<std::unique_ptr<const Block>> blocks;
  std::unique_ptr<const Block> collapse;  // from several streams to one
  NormSpec final_norm;
  std::optional<Linear> head;  // unless it is tied to the embedding
  double logit_cap = 0;        // 0 means none
  ImageInputs images;
  std::optional<DraftHead> draft_head;
  std::array<const SelfAttention*, 2> cache_owners{};  // whose keys an assistant reads

  bool reads_files = false;  // as it runs
  int64_t parameters = 0;
  Format weight_format = Format::kFloat32;  // of most weights
  std::string warning;                      // of tensors that it left unused
};

}  // namespace foveal::engine
