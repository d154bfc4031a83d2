#include "model/blocks/self_attention.hpp"

#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

struct AttentionLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const int64_t heads = cache.heads.query_heads;
    const int64_t size = cache.heads.head_size;
    const int64_t each = kind.gated ? 2 * size : size;
    const Tensor all = forward.project("query, key, value", x, norm, *query_key_value);
    if (!kind.attends) return store(forward, all);
    if (kind.owner == nullptr) store(forward, slice(all, 1, {heads * each, all.shape[1]}));
    if (indexer) indexer->store(forward, x, norm);
    if (forward.only_stores) return;
    if (indexer) indexer->select(forward, x, norm, x, norm, group);

    const Tensor queries = heads_of(all, heads, each);
    Tensor attended = forward.take(heads * size);
    forward.attend(
        group.plan,
        {group.rotated(slice(queries, 2, {0, size}), &query_norm, &group.query_rotations)}, cache,
        sinks, heads_of(attended, heads, size), group.lists);
    if (kind.gated) {
      const NormGateAdd gating{.x = heads_of(attended, heads, size),
                               .activation = NormGateAdd::kSigmoid,
                               .gate = slice(queries, 2, {size, each})};
      attended = forward.take(heads * size);
      forward.norm_gate_add(gating, heads_of(attended, heads, size));
    }
    forward.project("attention output", attended, {}, *output, out, add);
  }

  void store(Forward& forward, const Tensor& keys_and_values) const {
    const int64_t heads = cache.heads.kv_heads;
    const int64_t size = cache.heads.head_size;
    Tensor values = heads_of(keys_and_values, heads, size, kind.keys_as_values ? 0 : heads * size);
    if (value_norm) {
      const NormGateAdd normalizing{values, &value_norm};
      values = heads_of(forward.take(heads * size), heads, size);
      forward.norm_gate_add(normalizing, values);
    }
    group.store(forward, {group.rotated(heads_of(keys_and_values, heads, size), &key_norm)}, values,
                cache);
  }

  SelfAttention::Kind kind;
  const KvCacheGroup& group;
  const KvCache& cache;
  Norm norm, query_norm, key_norm, value_norm;
  Array sinks;
  std::shared_ptr<PlacedLinear> query_key_value, output;
  std::optional<Indexer::Placed> indexer;
};

}  // namespace

SelfAttention::SelfAttention(Builder& builder, int64_t layer, AttentionSpec attention,
                             const Kind& kind)
    : spec(std::move(attention)), kind(kind) {
  const std::string prefix = Builder::name(layer, "self_attn.");
  spec.first_key = builder.first_key;
  const int64_t size = spec.heads.head_size;
  const int64_t queries = spec.heads.query_heads * size;
  if (kind.normed) norm = builder.norm(layer, "input_layernorm");
  std::vector<Loader::Part> parts{{"q_proj", kind.gated ? 2 * queries : queries}};
  if (kind.head_norms) query_norm = builder.norm(prefix + "q_norm", size);
  if (kind.owner == nullptr) {
    const int64_t keys = spec.heads.kv_heads * size;
    parts.push_back({"k_proj", keys});
    if (!kind.keys_as_values) parts.push_back({"v_proj", keys, builder.precision(layer)});
    if (kind.head_norms) key_norm = builder.norm(prefix + "k_norm", size);
  } else {
    for (const char* unread : {"k_proj.", "k_norm.", "v_proj."})
      builder.loader.skip(prefix + unread);
  }
  query_key_value.parts =
      builder.loader.linears(prefix, parts, Builder::name(layer, kind.fused_name), builder.width,
                             builder.config.flag("attention_input_bias", kind.input_bias));
  output = builder.loader.linear(prefix + "o_proj", builder.width, queries, kind.output_bias);
}

SelfAttention& SelfAttention::add_in_two(Builder& builder) && {
  SelfAttention keys = *this;
  keys.kind.attends = false;
  keys.query_key_value.parts.erase(keys.query_key_value.parts.begin());
  query_key_value.parts.resize(1);
  kind.owner = &builder.add(std::move(keys));
  return builder.add(std::move(*this));
}

Layer SelfAttention::place(Placer& placer) const {
  const SelfAttention* owner = kind.owner ? kind.owner : this;
  const int64_t size = spec.heads.head_size;
  const int64_t group_size = spec.heads.query_heads / spec.heads.kv_heads;
  const Range heads =
      shard_heads(placer.rank, spec.heads.query_heads, group_size, size, owner->output.block());
  const Range kv_heads = groups_of(heads, group_size);
  AttentionSpec own = spec;
  own.rope = spec.rope.for_context(placer.placement.context);
  own.heads = {heads.size(), kv_heads.size(), size, size};
  KvCacheGroup& group = placer.groups.attention.join(own, placer);
  const Range queries = features_of(heads, kind.gated ? 2 * size : size);
  const Range keys = features_of(kv_heads, size);
  return AttentionLayer{
      kind,
      group,
      group.cache_of(owner, placer),
      placer.place(norm),
      placer.place(query_norm),
      placer.place(key_norm),
      placer.place(value_norm),
      placer.place(std::span(sinks).subspan(sinks.empty() ? 0 : heads.begin),
                   {1, heads.size(), 1, 1}),
      placer.column_parallel(query_key_value, {{0, queries}, {1, keys}, {2, keys}}),
      kind.attends ? placer.row_parallel(output, features_of(heads, size)) : nullptr,
      indexer ? std::optional(indexer->place(placer)) : std::nullopt};
}

}  // namespace foveal::engine
