#include "model/blocks/latent_attention.hpp"

#include <numeric>

#include "attention/planner.hpp"

namespace foveal {
namespace {

constexpr int64_t kHeadsTogether = 4;
constexpr int64_t kLeastExpanded = 64;  // queries; fewer would make many small ops

/// [tokens, features] as the same input for each of `heads`.
Tensor for_each_head(const Tensor& x, int64_t heads) {
  Tensor view = heads_of(x, heads, x.shape[1]);
  view.strides[1] = 0;
  return view;
}

}  // namespace

LatentGeometry::LatentGeometry(Settings settings, const Heads& expanded)
    : Geometry(std::move(settings)) {
  expanded_.heads = expanded;
}

void LatentGeometry::divide(Rank rank) {
  keep_heads(rank, expanded_.heads.value_size);
  expanded_.heads.query_heads = expanded_.heads.kv_heads =
      std::gcd(heads().query_heads, kHeadsTogether);
}

int64_t LatentGeometry::prompt_key_operations() const {
  return key_operations(expanded_.heads) / expanded_.heads.query_heads * heads().query_heads;
}

void LatentGeometry::allocate(ModelBackend& backend, std::span<const int64_t> pages,
                              int64_t context) {
  Geometry::allocate(backend, pages, context);
  const int64_t longest = std::min(context, options_.ring.size);
  expanded_.dtype = options_.dtype;
  expanded_.pages = backend.allocate(DType::kUint8,
                                     {ceil_div(longest, kPageSize), backend.page_bytes(expanded_)});
  latent_slots_ = backend.allocate(DType::kInt64, {Step::kMaxTokens / kLeastExpanded * longest});
  counting_ = backend.allocate(DType::kInt64, {longest});
}

bool LatentGeometry::expands(Range positions) const {
  const Ring& ring = options_.ring;
  if (options_.deterministic || positions.size() < kLeastExpanded) return false;
  if (positions.end > ring.size - ring.keep) return false;
  const auto queries = static_cast<double>(positions.size());
  const auto earlier = static_cast<double>(positions.begin);
  const auto saved = static_cast<double>(key_operations(heads()) - prompt_key_operations());
  const auto expanding =
      static_cast<double>(2 * heads().query_heads * heads().head_size *
                          (expanded_.heads.head_size + expanded_.heads.value_size));
  // A new token goes through the same weights in either form.
  return queries * (earlier + queries / 2) * saved > earlier * expanding;
}

void LatentGeometry::prepare(const Forward& forward) {
  const std::vector<Step::Part>& parts = forward.step.parts;
  size_t absorbed = parts.size();
  while (absorbed > 0 && expands(parts[absorbed - 1].positions)) --absorbed;
  absorbed_tokens_ = absorbed < parts.size() ? parts[absorbed].first_token : forward.step.size();
  place_tokens(forward);
  plan_parts(forward, absorbed);
  expansions_.clear();
  for (int64_t first_slot = 0; const Step::Part& part : std::span(parts).subspan(absorbed)) {
    plan_expansion(forward, part, first_slot);
    first_slot += part.positions.end;
  }
}

void LatentGeometry::plan_expansion(const Forward& forward, const Step::Part& part,
                                    int64_t first_slot) {
  const int64_t keys = part.positions.end;
  const int64_t queries = part.positions.size();
  indices_.resize(keys);
  std::iota(indices_.begin(), indices_.end(), 0);
  upload(forward.backend, indices_, counting_);

  Expansion& expansion = expansions_.emplace_back();
  expansion.tokens = {part.first_token, part.first_token + queries};
  Plan& plan = expansion.plan;
  start_plan(plan, expanded_.heads, 1);
  plan.positions.assign(indices_.end() - queries, indices_.end());
  plan.pages.assign(indices_.begin(), indices_.begin() + ceil_div(keys, kPageSize));
  plan.passes[0].requests.push_back({.queries = queries, .keys = {0, keys}});
  divide_work(plan, forward.backend.tiling(expanded_), {}, false);

  for (int64_t& index : indices_) index = part.slot(pool_, index);
  expansion.slots =
      upload(forward.backend, indices_, slice(latent_slots_, 0, {first_slot, first_slot + keys}));
}

/// Every rank makes the latents, and keeps them all.
void LatentAttention::place(Placer& placer) {
  const Heads& each = geometry.expanded().heads;
  const Range own = geometry.own_heads();
  const Range queries = features_of(own, each.head_size + each.rope_size);
  if (query_up) {
    placer.whole(query_and_latent);
    placer.outputs(query_up, {{0, queries}});
  } else {
    const Range latent{0, geometry.heads().head_size + each.rope_size};
    placer.outputs(query_and_latent, {{0, queries}, {1, latent}});
  }
  for (WeightsList* list : {&key_up, &key_down, &value_up}) placer.some(*list, own);
  placer.inputs(output, features_of(own, each.value_size));
}

int64_t LatentAttention::measure(Footprint& footprint) const {
  footprint.add(*query_and_latent);
  if (query_up) footprint.add(*query_up);
  for (const WeightsList* list : {&key_down, &value_up}) {
    for (const auto& weights : *list) footprint.add(*weights);
  }
  footprint.add(*output);
  const Heads& heads = geometry.heads();
  const Heads& few = geometry.expanded().heads;
  const int64_t absorbed = heads.query_heads * heads.head_size;
  return floats({query_and_latent->outputs, query_up ? query_up->outputs : 0, output->inputs,
                 absorbed, absorbed, heads.head_size + heads.rope_size,
                 few.query_heads * few.head_size, few.query_heads * few.value_size});
}

void LatentAttention::run(Forward& forward) {
  const Heads& heads = geometry.heads();
  const Heads& few = geometry.expanded().heads;
  const Tensor all = forward.project("query and latent", forward.residual, norm, *query_and_latent);
  const int64_t query_size = all.shape[1] - heads.head_size - heads.rope_size;
  const Tensor latent = heads_of(all, 1, heads.head_size, query_size);
  const Tensor rotary_key = heads_of(all, 1, heads.rope_size, query_size + heads.head_size);
  forward.store({HeadPart{latent, &latent_norm}, geometry.rotated(rotary_key)}, {},
                geometry.slots(), geometry.cache(layer));

  Tensor flat = slice(all, 1, {0, query_size});
  if (query_up) flat = forward.project("query", flat, query_norm, *query_up);
  const Tensor whole = heads_of(flat, heads.query_heads, few.head_size + few.rope_size);
  const Queries queries{slice(whole, 2, {0, few.head_size}),
                        slice(whole, 2, {few.head_size, whole.shape[2]})};
  const Tensor attended = forward.take(forward.step.size(), output->inputs);
  const Tensor out = heads_of(attended, heads.query_heads, few.value_size);
  if (geometry.absorbed_tokens() > 0) absorb(forward, queries, out);
  if (!geometry.expansions().empty()) expand(forward, queries, out);
  forward.add_to_residual("attention output", attended, *output);
}

void LatentAttention::absorb(Forward& forward, const Queries& queries, const Tensor& out) const {
  const Heads& heads = geometry.heads();
  const Range tokens{0, geometry.absorbed_tokens()};
  const auto take = [&] {
    return heads_of(forward.take(tokens.size(), heads.query_heads * heads.head_size),
                    heads.query_heads, heads.head_size);
  };
  const Tensor absorbed = take();
  const Tensor latents = take();
  forward.project_heads("absorb", slice(queries.plain, 0, tokens), key_down, absorbed);
  forward.attend(geometry.plan(), {HeadPart{absorbed}, geometry.rotated(queries.rotary)},
                 geometry.cache(layer), {}, latents);
  forward.project_heads("absorb", latents, value_up, out);
}

void LatentAttention::expand(Forward& forward, const Queries& queries, const Tensor& out) const {
  const Heads& heads = geometry.heads();
  const Heads& few = geometry.expanded().heads;
  const int64_t count = few.query_heads;
  const auto take = [&](int64_t size) {
    return heads_of(forward.take(Step::kMaxTokens, count * size), count, size);
  };
  const Tensor loaded = forward.take(Step::kMaxTokens, heads.head_size + heads.rope_size);
  const Tensor keys = take(few.head_size);
  const Tensor values = take(few.value_size);

  for (const auto& [tokens, slots, plan] : geometry.expansions()) {
    const Tensor rotations = slice(geometry.rotations(), 0, tokens);
    for (int64_t first = 0; first < heads.query_heads; first += count) {
      for (int64_t key = 0; key < slots.shape[0]; key += Step::kMaxTokens) {
        const Range some{key, std::min(key + Step::kMaxTokens, slots.shape[0])};
        const Tensor rows = slice(loaded, 0, {0, some.size()});
        forward.timed("load latents", [&] {
          forward.backend.load_keys(geometry.cache(layer), slice(slots, 0, some), rows);
        });
        const Tensor latent = for_each_head(slice(rows, 1, {0, heads.head_size}), count);
        const Tensor rotary =
            for_each_head(slice(rows, 1, {heads.head_size, rows.shape[1]}), count);
        forward.project_heads("expand", latent, std::span(key_up).subspan(first, count), keys);
        forward.project_heads("expand", latent, std::span(value_up).subspan(first, count), values);
        forward.store({HeadPart{keys}, HeadPart{rotary}}, values, geometry.expanded_slots(some),
                      geometry.expanded());
      }
      const auto own = [&](const Tensor& x) {
        return slice(slice(x, 0, tokens), 1, {first, first + count});
      };
      forward.attend(plan,
                     {HeadPart{own(queries.plain)},
                      geometry.rotated(own(queries.rotary), nullptr, &rotations)},
                     geometry.expanded(), {}, own(out));
    }
  }
}

}  // namespace foveal
