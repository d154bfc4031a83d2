#pragma once

#include <utility>

#include "runtime/arena.hpp"
#include "runtime/placed_linear.hpp"
#include "runtime/placement.hpp"
#include "runtime/profile.hpp"

namespace foveal::engine {

/// Holds a backend for the ops of a step. With no backend, as in a dry run, it does nothing.
class BackendHold {
 public:
  explicit BackendHold(ModelBackend* backend) : backend_(backend) { resume(); }
  ~BackendHold() { pause(); }
  BackendHold(const BackendHold&) = delete;
  BackendHold& operator=(const BackendHold&) = delete;

  /// Only once the queued ops have been waited for.
  void pause() noexcept {
    if (std::exchange(held_, false)) backend_->end_step();
  }
  void resume() {
    if (backend_ == nullptr) return;
    backend_->begin_step();
    held_ = true;
  }

 private:
  ModelBackend* backend_;
  bool held_ = false;
};

/// One forward pass: the backend's ops, with memory for their results and a record of their time.
/// A dry run takes the same memory, and skips the ops.
struct Forward {
  /// A row for each token, which lasts until the next block starts.
  Tensor take(int64_t features) const { return arena.take(batch->size(), features); }
  /// Copies values to the start of an array, and gives that part of it.
  template <class Value>
  Tensor upload(const std::vector<Value>& values, const Tensor& array) const {
    const Tensor part = slice(array, 0, {0, std::ssize(values) / array.strides[0]});
    if (!dry && !values.empty())
      placement.backend.write({values.data(), part.dtype, shape_of(part).sizes}, part);
    return part;
  }

  void embed(const PlacedLinear& table, float scale, const Tensor& out) const;
  /// Gives the batch's embedded rows a part of their embeddings, which is as wide as `out`.
  void embed_images(int64_t part, const Tensor& out, bool add) const;
  void norm_gate_add(const NormGateAdd& how, const Tensor& out) const;
  // `name` is what the profile calls these GEMMs.
  Tensor project(std::string_view name, const Tensor& x, const Norm& norm,
                 const PlacedLinear& linear) const;
  void project(std::string_view name, const Tensor& x, const Norm& norm, const PlacedLinear& linear,
               const Tensor& out, bool add) const;
  void project_heads(std::string_view name, const Tensor& x,
                     std::span<const std::shared_ptr<Weights>> weights, const Tensor& out) const;
  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out) const;
  void store(const HeadParts& keys, const Tensor& values, const Tensor& slots,
             const KvCache& cache) const;
  /// out is [tokens, query heads, value size], and any lse has one feature. `lists` is
  /// [tokens, places], for a plan that has them.
  void attend(const Plan& plan, const HeadParts& queries, const KvCache& cache, const Array& sinks,
              const Tensor& out, const Array& lists = {}, const Tensor& lse = {}) const;
  void all_reduce(const Tensor& x) const;
  /// Copies its trunk's page to each branch, in an array with so many rows to a page.
  void fork_pages(size_t pool, const Tensor& array, int64_t rows = 1) const;

  BackendHold hold_backend() const { return BackendHold(dry ? nullptr : &placement.backend); }
  /// Any other op, as op(backend).
  template <class Op>
  void run(const OpRecord& work, const Op& op) const {
    if (!dry) record(profile, work, [&] { op(placement.backend); });
  }

  const Placement& placement;
  ActivationArena& arena;
  Profile* profile;
  bool dry;
  const Batch* batch;
  Tensor ids;
  Tensor positions, token_types;  // of whole texts
  Tensor image_embeddings;        // that a vision tower writes, or that stand in for tokens
  Tensor layer_inputs;            // Gemma's embeddings for each layer: [tokens, layers, size]
  const Tensor* rows = nullptr;   // of those, once only the outputs are left in the batch
  bool only_stores = false;       // attention stops once it has filled its cache
  // If some of the model is offloaded.
  const Forward* host = nullptr;
  BackendHold* hold = nullptr;
};

/// [tokens, heads, size], from feature `first` of [tokens, features] on.
Tensor heads_of(const Tensor& x, int64_t heads, int64_t size, int64_t first = 0);
/// [tokens, features] as the same input for each of `heads`.
Tensor for_each_head(const Tensor& x, int64_t heads);

}  // namespace foveal::engine
