// Recurrent state is paged like any window. One pool has a snapshot for the end of each page: the
// state, and the last inputs of the convolution. A token sees that of the page before its own, so a
// prefix can be resumed wherever its snapshot is still there. The other pool has a log of the
// tokens in the page that is being filled.
#pragma once

#include "runtime/placer.hpp"

namespace foveal::engine {

/// Layers with one shape of convolution, and of any linear attention after it.
class RecurrentCacheGroup {
 public:
  struct Key {
    int64_t key_heads, heads, key_size, value_size, taps;
    bool tiled;             // as DeltaProblem's
    int64_t bare_channels;  // that feed no attention

    int64_t keys() const { return key_heads * key_size; }
    int64_t values() const { return heads * value_size; }
    int64_t channels() const { return 2 * keys() + values() + bare_channels; }
    bool operator==(const Key&) const = default;
  };
  /// Of one layer.
  struct State {
    Array states, tails;  // of the snapshots
    Array logs, recent;
  };

  RecurrentCacheGroup(const Key& key, Placer& placer);

  State allocate_layer(Placer& placer) const;
  void prepare(const Forward& forward);
  Tensor convolve(const Forward& forward, const Tensor& x, const Tensor& taps, const State& state,
                  bool silu) const;
  /// Completes a problem whose inputs are [tokens, heads, size], and gives [tokens, values].
  Tensor recall(const Forward& forward, DeltaProblem problem, const State& state) const;

  const Key key;

 private:
  /// Its convolution is given the rows from `first_row` on.
  void link(const Batch::Sequence& sequence, int64_t index, const DeltaJob& job, int64_t first_row);

  size_t snapshot_pool_, log_pool_;
  Array all_links_;
  // Of the latest batch.
  std::vector<DeltaJob> jobs_;
  std::vector<int32_t> words_;
  Tensor links_;  // as Convolution's
};

}  // namespace foveal::engine
