#include "model/blocks/compressed_attention.hpp"

namespace foveal::engine {
namespace {

struct CompressedLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const int64_t heads = cache.heads.query_heads;
    const int64_t size = cache.heads.head_size;
    const Tensor all = forward.project("query and key", x, norm, *query_and_key);
    const Tensor source = slice(all, 1, {0, query_up->inputs});
    group.store(forward, {group.rotated(heads_of(all, 1, size, query_up->inputs), &key_norm)}, {},
                cache);
    if (compressor) (*compressor)(forward, x, norm);
    if (compressor && indexer) {
      indexer->store(forward, x, norm);
      indexer->select(forward, x, norm, source, query_norm, compressor->group);
    }

    const Tensor flat = forward.project("query", source, query_norm, *query_up);
    const Tensor attended = attend(forward, group.rotated(heads_of(flat, heads, size), &head_norm));
    forward.run({"rotate"}, [&](ModelBackend& backend) {  // the queries are no longer needed
      backend.rotate(group.rotated(attended, nullptr, &group.output_rotations),
                     heads_of(flat, heads, size));
    });
    const int64_t groups = std::ssize(output_down);
    const Tensor low = forward.take(output->inputs);
    forward.project_heads("attention output", heads_of(flat, groups, output_down[0]->inputs),
                          output_down, heads_of(low, groups, output_down[0]->outputs));
    forward.project("attention output", low, {}, *output, out, add);
  }

  /// The two caches are attended apart, and each result gets the sigmoid of its lead in
  /// log-sum-exp. The sinks go with the compressed keys, so that both are finite.
  Tensor attend(Forward& forward, const HeadPart& queries) const {
    const auto take = [&](int64_t size) {
      const int64_t heads = cache.heads.query_heads;
      return heads_of(forward.take(heads * size), heads, size);
    };
    const Tensor near = take(cache.heads.head_size);
    if (!compressor) {
      forward.attend(group.plan, {queries}, cache, sinks, near);
      return near;
    }
    const Tensor far = take(cache.heads.head_size);
    const Tensor near_lse = take(1);
    const Tensor lead = take(1);
    const KvCacheGroup& compressed = compressor->group;
    forward.attend(group.plan, {queries}, cache, {}, near, {}, near_lse);
    forward.attend(compressed.plan, {queries}, compressor->cache, sinks, far, compressed.lists,
                   lead);
    forward.norm_gate_add({.x = near_lse, .factor = -1, .kept = 1}, lead);
    forward.norm_gate_add({.x = near, .factor = -1, .kept = 1}, far);
    forward.norm_gate_add({.x = far, .activation = NormGateAdd::kSigmoid, .gate = lead, .kept = 1},
                          near);
    return near;
  }

  const KvCacheGroup& group;
  const KvCache& cache;
  Norm norm, query_norm, head_norm, key_norm;
  Array sinks;
  std::shared_ptr<PlacedLinear> query_and_key, query_up, output;
  WeightsList output_down;
  std::optional<Compressor::Placed> compressor;
  std::optional<Indexer::Placed> indexer;
};

/// With the rotary features last.
Rope filling(const Config& config, Rope rope, int64_t size) {
  if (rope.size() > size || size % 2 != 0) {
    config.refuse("a head has ", size, " features, but needs an even number from ", rope.size(),
                  " up");
  }
  rope.still_pairs = (size - rope.size()) / 2;
  return rope;
}

void load_compressor(Builder& builder, const std::string& prefix, Compressor& own, bool overlap) {
  using enum Loader::Precision;
  const int64_t size = own.spec.heads.head_size;
  const int64_t outputs = overlap ? 2 * size : size;
  own.inputs.parts = {
      builder.loader.linear(prefix + "wkv", outputs, builder.width, false, kHigh),
      builder.loader.linear(prefix + "wgate", outputs, builder.width, false, kHigh)};
  own.gate_bias = builder.loader.floats(prefix + "ape", {own.spec.ratio, outputs});
  own.norm = builder.norm(prefix + "norm", size);
  own.overlap = overlap;
}

}  // namespace

CompressedAttention::CompressedAttention(Builder& builder, int64_t layer, const Rope& rope,
                                         int64_t ratio, bool indexed) {
  const Config& config = builder.config;
  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "attn.");
  const int64_t heads = config.integer("num_attention_heads", 1, kMaxModelSize / kMaxHeadSize);
  const int64_t size = config.integer("head_dim", 1, kMaxHeadSize);
  const int64_t rank = builder.size("q_lora_rank");
  const AttentionSpec whole{.heads = {heads, 1, size, size},
                            .rope = filling(config, rope, size),
                            .scale = 1 / std::sqrt(static_cast<double>(size)),
                            .latent = true,
                            .in_rows = true};
  window = whole;
  window.window = config.integer("sliding_window", 1, kMaxPosition);
  window.rotated_values = true;

  norm = builder.norm(layer, "input_layernorm");
  query_and_key.parts = {
      loader.linear(prefix + "wq_a", rank, builder.width),
      loader.linear(prefix + "wkv", size, builder.width, false, Loader::Precision::kHigh)};
  query_norm = builder.norm(prefix + "q_norm", rank);
  query_up = loader.linear(prefix + "wq_b", heads * size, rank);
  head_norm = builder.unit_norm(size);
  key_norm = builder.norm(prefix + "norm", size);
  sinks = loader.floats(prefix + "attn_sink", {heads});

  const int64_t groups = config.integer("o_groups", 1, heads);
  const int64_t low = config.integer("o_lora_rank", 1, kMaxModelSize / groups);
  if (heads % groups != 0) config.refuse("o_groups must divide num_attention_heads");
  const StoredMatrix down =
      loader.matrix(prefix + "wo_a.weight", {groups * low, heads / groups * size});
  for (int64_t group = 0; group < groups; ++group) {
    output_down.emplace_back(loader.projection(down.part(group * low, low)));
  }
  output = loader.linear(prefix + "wo_b", builder.width, groups * low);
  if (ratio == 0) return;

  Compressor& far = compressor.emplace(Compressor{whole});
  far.spec.ratio = checked_ratio(config, ratio);
  load_compressor(builder, prefix + "compressor.", far, indexed);
  if (!indexed) return;

  far.spec.listed = config.integer("index_topk", 1, kMostListed);
  const int64_t index_heads = config.integer("index_n_heads", 1, 1024);
  const int64_t index_size = config.integer("index_head_dim", 1, kMaxHeadSize);
  Indexer& own =
      indexer.emplace(builder, index_heads, index_size, filling(config, rope, index_size), ratio);
  load_compressor(builder, prefix + "indexer.compressor.", own.keys, true);
  own.queries = loader.linear(prefix + "indexer.wq_b", index_heads * index_size, rank);
  own.weights = loader.linear(prefix + "indexer.weights_proj", index_heads, builder.width, false,
                              Loader::Precision::kExact);
}

/// Each rank has whole groups of heads, and all the keys.
Layer CompressedAttention::place(Placer& placer) const {
  const int64_t count = std::ssize(output_down);
  const Range groups = shard(placer.rank, count, 1, "groups of heads");
  const Range heads = features_of(groups, window.heads.query_heads / count);
  AttentionSpec own = window;
  own.heads.query_heads = heads.size();
  KvCacheGroup& group = placer.groups.attention.join(own, placer);
  CompressedLayer layer{
      group,
      group.cache_of(this, placer),
      placer.place(norm),
      placer.place(query_norm),
      placer.place(head_norm),
      placer.place(key_norm),
      placer.place(std::span(sinks).subspan(heads.begin), {1, heads.size(), 1, 1}),
      placer.replicated(query_and_key),
      placer.column_parallel(query_up, {{0, features_of(heads, own.heads.head_size)}}),
      placer.row_parallel(output, features_of(groups, output_down[0].outputs()))};
  for (const Linear& each : std::span(output_down).subspan(groups.begin, groups.size())) {
    layer.output_down.push_back(placer.member(each, Placer::Use::kEachToken));
  }
  if (compressor) layer.compressor.emplace(compressor->place(placer, heads.size()));
  if (indexer) layer.indexer.emplace(indexer->place(placer));
  return layer;
}

}  // namespace foveal::engine
