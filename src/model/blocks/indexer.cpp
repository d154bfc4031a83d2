#include "model/blocks/indexer.hpp"

namespace foveal::engine {

int64_t checked_ratio(const Config& config, int64_t ratio) {
  if (ratio < 1 || ratio > 1024 || (kPageSize % ratio != 0 && ratio % kPageSize != 0)) {
    config.refuse("a compression ratio is ", ratio, ", but must divide ", kPageSize,
                  " or be a multiple of it, up to 1024");
  }
  return ratio;
}

void Compressor::Placed::operator()(Forward& forward, const Tensor& x,
                                    const Norm& input_norm) const {
  const int64_t size = cache.heads.head_size;
  Tensor keys = forward.project("compressor", x, input_norm, *inputs);
  if (recent != nullptr) {
    const Range gates{gate_bias ? keys.shape[1] / 2 : 0, keys.shape[1]};
    if (gate_bias) {
      forward.norm_gate_add({.x = gate_bias, .rows = &recent->phases, .kept = 1},
                            slice(keys, 1, gates));
    }
    const Pooling pooling{recent->store(forward, keys, *recent_cache), recent->links,
                          gates.begin / size, forward.take(size)};
    if (recent->links.shape[0] > 0) {
      forward.run({"compressor"}, [&](ModelBackend& backend) { backend.pool_rows(pooling); });
    }
    keys = pooling.out;
  }
  group.store(forward, {group.rotated(heads_of(keys, 1, size), &norm)}, {}, cache);
}

Compressor::Placed Compressor::place(Placer& placer, int64_t query_heads) const {
  AttentionSpec own = spec;
  own.heads.query_heads = query_heads;
  KvCacheGroup& group = placer.groups.attention.join(own, placer);
  const int64_t size = spec.heads.head_size;
  const int64_t halves = overlap ? 2 : 1;
  Placed placed{group, group.cache_of(&spec, placer), placer.replicated(inputs), placer.place(norm),
                placer.place(gate_bias, {spec.ratio, halves * size})};
  if (spec.ratio == 1 && gate_bias.empty()) return placed;
  RecentRowsGroup& recent = placer.groups.recent.join({.size = size,
                                                       .parts = halves * std::ssize(inputs.parts),
                                                       .taps = halves * spec.ratio,
                                                       .ratio = spec.ratio,
                                                       .overlap = overlap},
                                                      placer);
  placed.recent = &recent;
  placed.recent_cache = &recent.cache_of(&inputs, placer);
  return placed;
}

void Indexer::Placed::select(Forward& forward, const Tensor& x, const Norm& input_norm,
                             const Tensor& source, const Norm& source_norm,
                             const KvCacheGroup& reader) const {
  const KvCacheGroup& group = store.group;
  const Heads& heads = group.key.heads;
  const Tensor own = heads_of(forward.project("indexer inputs", source, source_norm, *queries),
                              heads.query_heads, heads.head_size);
  Selection selection{.out = Rows(with_rank(reader.lists, 4)),
                      .ratio = group.key.ratio / reader.key.ratio};
  if (weights) {
    const Tensor gains = forward.project("indexer inputs", x, input_norm, *weights);
    selection.weights = Rows(insert_axis(heads_of(gains, heads.query_heads, 1), 0), false);
  }
  forward.run({"indexer"}, [&](ModelBackend& backend) {
    backend.select_keys(group.plan, selection,
                        group.rotated(own, &query_norm, &group.query_rotations), store.cache);
  });
}

Indexer::Indexer(Builder& builder, int64_t heads, int64_t size, Rope rope, int64_t ratio) {
  if (rope.size() > size || size % 2 != 0) {
    builder.config.refuse("the indexer's heads have ", size,
                          " features, but need an even number from ", rope.size(), " up");
  }
  keys.spec = {.heads = {heads, 1, size},
               .rope = std::move(rope),
               .latent = true,
               .first_key = builder.first_key,
               .in_rows = true,
               .ratio = checked_ratio(builder.config, ratio)};
}

Indexer::Placed Indexer::place(Placer& placer) const {
  return {keys.place(placer), placer.replicated(queries),
          weights ? placer.replicated(*weights) : nullptr, placer.place(query_norm)};
}

}  // namespace foveal::engine
