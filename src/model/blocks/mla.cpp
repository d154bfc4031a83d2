#include "model/blocks/mla.hpp"

#include <numeric>

#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

struct MlaLayer {
  struct Queries {
    Tensor plain, rope;  // [tokens, heads, size]
  };

  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool add) const {
    const Heads& heads = cache.heads;
    const Heads& few = group.key.expanded;
    const Tensor all = forward.project("query and latent", x, norm, *query_and_latent);
    const int64_t query_size = all.shape[1] - heads.head_size - heads.rope_size;
    const Tensor latent = heads_of(all, 1, heads.head_size, query_size);
    const Tensor rope_key = heads_of(all, 1, heads.rope_size, query_size + heads.head_size);
    group.latents.store(forward, {HeadPart{latent, &latent_norm}, group.latents.rotated(rope_key)},
                        {}, cache);
    if (indexer) indexer->store(forward, x, norm);
    if (forward.only_stores) return;

    Tensor flat = slice(all, 1, {0, query_size});
    if (indexer) indexer->select(forward, x, norm, flat, query_norm, group.latents);
    if (query_up) flat = forward.project("query", flat, query_norm, *query_up);
    const Tensor whole = heads_of(flat, heads.query_heads, few.head_size + few.rope_size);
    const Queries queries{slice(whole, 2, {0, few.head_size}),
                          slice(whole, 2, {few.head_size, whole.shape[2]})};
    const Tensor attended = forward.take(output->inputs);
    const Tensor by_head = heads_of(attended, heads.query_heads, few.value_size);
    if (group.absorbed_rows > 0) absorb(forward, queries, by_head);
    if (!group.expansions.empty()) expand(forward, queries, by_head);
    forward.project("attention output", attended, {}, *output, out, add);
  }

  void absorb(Forward& forward, const Queries& queries, const Tensor& out) const {
    const Heads& heads = cache.heads;
    const auto take = [&] {
      return heads_of(forward.arena.take(group.absorbed_rows, heads.query_heads * heads.head_size),
                      heads.query_heads, heads.head_size);
    };
    const Tensor absorbed = take();
    const Tensor latents = take();
    forward.project_heads("absorb", slice(queries.plain, 0, {0, group.absorbed_rows}), key_down,
                          absorbed);
    forward.attend(group.latents.plan, {HeadPart{absorbed}, group.latents.rotated(queries.rope)},
                   cache, {}, latents, group.latents.lists);
    forward.project_heads("absorb", latents, value_up, out);
  }

  void expand(Forward& forward, const Queries& queries, const Tensor& out) const {
    constexpr int64_t kKeys = Batch::kMaxTokens;  // at a time
    const Heads& heads = cache.heads;
    const Heads& few = group.key.expanded;
    const int64_t count = few.query_heads;
    const auto take = [&](int64_t size) {
      return heads_of(forward.arena.take(kKeys, count * size), count, size);
    };
    const Tensor loaded = forward.arena.take(kKeys, heads.head_size + heads.rope_size);
    const Tensor keys = take(few.head_size);
    const Tensor values = take(few.value_size);

    for (const MlaCacheGroup::Expansion& each : group.expansions) {
      const Tensor rotations = slice(group.latents.rotations, 0, each.rows);
      for (int64_t first = 0; first < heads.query_heads; first += count) {
        for (int64_t key = 0; key < each.slots.shape[0]; key += kKeys) {
          const Range some{key, std::min(key + kKeys, each.slots.shape[0])};
          const Tensor rows = slice(loaded, 0, {0, some.size()});
          forward.run({"load latents"}, [&](ModelBackend& backend) {
            backend.load_keys(cache, slice(each.slots, 0, some), rows);
          });
          const Tensor latent = for_each_head(slice(rows, 1, {0, heads.head_size}), count);
          const Tensor rope =
              for_each_head(slice(rows, 1, {heads.head_size, rows.shape[1]}), count);
          forward.project_heads("expand", latent, std::span(key_up).subspan(first, count), keys);
          forward.project_heads("expand", latent, std::span(value_up).subspan(first, count),
                                values);
          forward.store({HeadPart{keys}, HeadPart{rope}}, values, slice(group.counting, 0, some),
                        group.expanded);
        }
        const auto own = [&](const Tensor& x) {
          return slice(slice(x, 0, each.rows), 1, {first, first + count});
        };
        const HeadPart rotated = group.latents.rotated(own(queries.rope), nullptr, &rotations);
        forward.attend(each.plan, {HeadPart{own(queries.plain)}, rotated}, group.expanded, {},
                       own(out));
      }
    }
  }

  const MlaCacheGroup& group;
  const KvCache& cache;
  Norm norm, query_norm, latent_norm;
  std::shared_ptr<PlacedLinear> query_and_latent, query_up, output;
  std::optional<Indexer::Placed> indexer;
  WeightsList key_up, key_down, value_up;
};

}  // namespace

MlaBlock::MlaBlock(Builder& builder, int64_t layer) {
  constexpr double kInnerEpsilon = 1e-6;  // whatever rms_norm_eps is
  const Config& config = builder.config;
  const auto size = [&](const char* key) { return config.integer(key, 1, kMaxHeadSize); };
  const int64_t heads = config.integer("num_attention_heads", 1, kMaxModelSize / kMaxHeadSize);
  const int64_t latent = size("kv_lora_rank");
  expanded = {heads, heads, size("qk_nope_head_dim"), size("v_head_dim"), size("qk_rope_head_dim")};
  const int64_t key_size = expanded.head_size + expanded.rope_size;
  const Rope rope = read_rope(config, rope_settings(config), config.positive("rope_theta", 10000),
                              expanded.rope_size);
  absorbed = {.heads = {heads, 1, latent, latent, expanded.rope_size},
              .rope = rope,
              .scale = rope.softmax_factor / std::sqrt(static_cast<double>(key_size)),
              .latent = true,
              .first_key = builder.first_key};

  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "self_attn.");
  const int64_t width = builder.width;
  const int64_t rank = config.integer("q_lora_rank", 0, kMaxModelSize, 0);
  const bool biased = config.flag("attention_bias", false);
  norm = builder.norm(layer, "input_layernorm");
  query_and_latent.parts = {
      rank > 0 ? loader.linear(prefix + "q_a_proj", rank, width, biased)
               : loader.linear(prefix + "q_proj", heads * key_size, width),
      loader.linear(prefix + "kv_a_proj_with_mqa", latent + expanded.rope_size, width, biased)};
  if (rank > 0) {
    query_norm = builder.norm(prefix + "q_a_layernorm", rank, kInnerEpsilon);
    query_up = loader.linear(prefix + "q_b_proj", heads * key_size, rank);
  }
  latent_norm = builder.norm(prefix + "kv_a_layernorm", latent, kInnerEpsilon);
  load_heads(loader, prefix);
  output = loader.linear(prefix + "o_proj", width, heads * expanded.value_size, biased);
}

void MlaBlock::make_sparse(Builder& builder, int64_t layer, bool has_indexer, bool interleaved) {
  const Config& config = builder.config;
  if (!query_up) config.refuse("sparse attention needs a q_lora_rank");
  absorbed.in_rows = true;
  absorbed.listed = config.integer("index_topk", 1, kMostListed, 2048);
  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, "self_attn.indexer.");
  if (!has_indexer) return loader.skip(prefix);

  using enum Loader::Precision;
  const int64_t heads = config.integer("index_n_heads", 1, 1024);
  const int64_t size = config.integer("index_head_dim", 1, kMaxHeadSize, 128);
  Rope rope = absorbed.rope;
  rope.interleaved = interleaved;
  Indexer& own = indexer.emplace(builder, heads, size, rope, 1);
  own.keys.inputs = loader.linear(prefix + "wk", size, builder.width, false, kHigh);
  own.keys.norm = builder.norm(prefix + "k_norm", size, 1e-6);
  own.keys.norm.bias = loader.floats(prefix + "k_norm.bias", {size});
  own.queries = loader.linear(prefix + "wq_b", heads * size, query_up->inputs());
  own.weights = loader.linear(prefix + "weights_proj", heads, builder.width, false, kExact);
}

/// Newer GGUF files split kv_b_proj, and keep the keys' half transposed.
void MlaBlock::load_heads(Loader& loader, const std::string& prefix) {
  constexpr auto kPrecision = Loader::Precision::kHigh;
  const auto [heads, _, key_size, value_size, rope_size] = expanded;
  const int64_t latent = absorbed.heads.head_size;
  const bool joined = loader.has(prefix + "kv_b_proj.weight");
  for (int64_t head = 0; head < heads; ++head) {
    StoredMatrix keys, values;
    if (joined) {
      const int64_t size = key_size + value_size;
      const StoredMatrix all = loader.matrix(prefix + "kv_b_proj.weight", {heads * size, latent});
      keys = all.part(head * size, key_size);
      values = all.part(head * size + key_size, value_size);
    } else {
      keys = loader.matrix(prefix + "k_b_proj.weight", {heads, latent, key_size}, head);
      values = loader.matrix(prefix + "v_b_proj.weight", {heads, value_size, latent}, head);
    }
    // A transposed copy is made by way of floats.
    const Format plain = is_float(keys.format) ? keys.format : Format::kFloat32;
    const bool quantized = !is_plain(keys.format) && keys.rows % 32 == 0;
    Linear turned = {
        {keys, quantized ? Format::kQ8_0 : loader.format_for(plain, keys.rows, kPrecision)}};
    turned.transposed = true;
    (joined ? key_down : key_up).push_back(turned);
    (joined ? key_up : key_down).emplace_back(loader.projection(keys, {}, kPrecision));
    value_up.emplace_back(loader.projection(values, {}, kPrecision));
  }
}

/// Every rank makes the latents, and keeps them all.
Layer MlaBlock::place(Placer& placer) const {
  constexpr int64_t kHeadsTogether = 4;
  const int64_t all = expanded.query_heads;
  const Range heads = shard_heads(placer.rank, all, all, expanded.value_size, output.block());
  MlaCacheGroup::Key key{absorbed, expanded};
  key.absorbed.heads.query_heads = heads.size();
  key.expanded.query_heads = key.expanded.kv_heads = std::gcd(heads.size(), kHeadsTogether);
  MlaCacheGroup& group = placer.groups.mla.join(key, placer);

  const Range queries = features_of(heads, expanded.head_size + expanded.rope_size);
  const Range latent{0, absorbed.heads.head_size + expanded.rope_size};
  MlaLayer layer{group,
                 group.cache_of(this, placer),
                 placer.place(norm),
                 placer.place(query_norm),
                 placer.place(latent_norm),
                 query_up ? placer.replicated(query_and_latent)
                          : placer.column_parallel(query_and_latent, {{0, queries}, {1, latent}}),
                 query_up ? placer.column_parallel(*query_up, {{0, queries}}) : nullptr,
                 placer.row_parallel(output, features_of(heads, expanded.value_size))};
  const auto place_heads = [&](const std::vector<Linear>& list, WeightsList& placed,
                               Placer::Use use) {
    for (const Linear& head : std::span(list).subspan(heads.begin, heads.size())) {
      placed.push_back(placer.member(head, use));
    }
  };
  if (indexer) layer.indexer.emplace(indexer->place(placer));
  if (!absorbed.in_rows) place_heads(key_up, layer.key_up, Placer::Use::kSometimes);
  place_heads(key_down, layer.key_down, Placer::Use::kEachToken);
  place_heads(value_up, layer.value_up, Placer::Use::kEachToken);
  return layer;
}

}  // namespace foveal::engine
