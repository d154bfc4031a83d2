// A model is a list of blocks, each of which adds its result to the residual stream.
#pragma once

#include "model/footprint.hpp"
#include "model/forward.hpp"
#include "model/placer.hpp"

namespace foveal {

class Block {
 public:
  /// Whether a token's way through it depends on other tokens, or matters to them.
  enum class Reach { kOwnToken, kReadsCache, kWritesCache };

  virtual ~Block() = default;

  virtual Reach reach() const { return Reach::kOwnToken; }

  /// Tells its group where its heads may be cut, before the group divides them among the ranks.
  virtual void constrain() const {}
  virtual void place(Placer& placer) = 0;

  /// Adds what one token asks of it, and gives the floats that it takes of a Forward for each.
  virtual int64_t measure(Footprint& footprint) const = 0;
  /// Those that it keeps for later blocks.
  virtual int64_t lasting_floats() const { return 0; }
  virtual void run(Forward& forward) = 0;

 protected:
  static int64_t floats(std::initializer_list<int64_t> features) {
    int64_t total = 0;
    for (const int64_t count : features) total += Forward::row_floats(count);
    return total;
  }
};

}  // namespace foveal
