// The processes that share one model.
#pragma once

#include <vector>

#include "core/arithmetic.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

struct Rank {
  int64_t index = 0;
  int64_t count = 1;

  bool leads() const { return index == 0; }
  Range part_of(int64_t size) const { return Range{0, size}.part(index, count); }
  /// Experts go to the ranks in turn, since a router may favour a few groups of neighbours.
  bool is_dealt(int64_t expert) const { return expert % count == index; }
};

/// Every rank makes the same calls in the same order. Tensors are float32 [rows, features].
class Cluster {
 public:
  virtual ~Cluster() = default;

  virtual Rank rank() const = 0;
  /// The ranks that share this one's memory, with itself.
  virtual int64_t ranks_here() const = 0;

  /// From the first rank. The others sleep if it is long in coming.
  virtual void broadcast(std::vector<int64_t>& words) = 0;
  virtual void take_least(std::vector<int64_t>& words) = 0;
  /// All get the same bits. If `ordered`, those of a row do not depend on the other rows. The gaps
  /// between rows are overwritten.
  virtual void all_reduce(const Tensor& x, bool ordered) = 0;
  /// Each rank has its part_of() the features, and the first gets them all.
  virtual void all_gather(const Tensor& x) = 0;
  /// A process that ends without this ends the whole job, as a failure.
  virtual void leave() = 0;
};

}  // namespace foveal
