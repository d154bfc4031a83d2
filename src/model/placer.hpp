#pragma once

#include "model/division.hpp"
#include "model/loader.hpp"

namespace foveal {

/// Moves this rank's share of the weights to its backend, one matrix at a time. Each call replaces
/// StoredWeights with the backend's own.
class Placer {
 public:
  using Slot = std::shared_ptr<Weights>;

  /// Of the outputs of one projection.
  struct Cut {
    size_t part;
    Range outputs;
  };

  explicit Placer(Loader& loader) : rank(loader.backend.rank()), loader(loader) {}

  /// The inputs of these StoredWeights can be cut only at multiples of this.
  static int64_t block_of(const Weights& weights);

  void whole(Slot& weights);
  /// Keeps only these of the list.
  void some(WeightsList& list, Range own);
  void dealt(WeightsList& experts);
  /// Cuts of parts that the weights lack are ignored.
  void outputs(Slot& weights, std::initializer_list<Cut> cuts);
  /// Their products are then terms of a sum over the ranks.
  void inputs(Slot& weights, Range own);
  /// With one output for each token.
  void vocabulary(Slot& weights);

  int64_t bytes() const { return bytes_; }

  const Rank rank;
  Loader& loader;

 private:
  void place(Slot& weights, std::span<const Projection> parts);
  void place_transposed(Slot& weights, const StoredMatrix& matrix);
  Slot pack(std::span<const Projection> parts, Gate gate, Residence residence);
  std::vector<float> decode(const StoredMatrix& matrix);

  ModelBackend& backend_ = loader.backend;
  const LoadOptions& options_ = loader.options;
  int64_t bytes_ = 0;
};

}  // namespace foveal
