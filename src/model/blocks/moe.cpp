#include "model/blocks/moe.hpp"

#include "runtime/offload.hpp"

namespace foveal::engine {

MoeBlock::MoeBlock(Builder& builder, int64_t layer, std::string_view router_name, int64_t count,
                   bool biased)
    : router(builder.loader.linear(Builder::name(layer, router_name), count, builder.width, biased,
                                   Loader::Precision::kExact)),
      routing{.chosen = builder.config.integer("num_experts_per_tok", 1, count)} {
  norm = builder.norm(layer, "post_attention_layernorm");
}

void MoeBlock::load_experts(Builder& builder, int64_t layer, int64_t inner, Gate gate,
                            std::string_view module) {
  Loader& loader = builder.loader;
  const std::string prefix = Builder::name(layer, module);
  const int64_t count = router.outputs();
  const std::string fused = prefix + "gate_up_proj";
  // Qwen3-VL's have their inputs first. If the first is square, the second tells.
  const auto has_rows = [&](const std::string& name, int64_t rows, int64_t columns) {
    return loader.has(name) && rows != columns && loader.find(name).format &&
           loader.find(name).shape == std::vector{count, rows, columns} &&
           is_float(loader.find(name).checked_format());
  };
  const bool inputs_first = has_rows(fused, builder.width, 2 * inner) ||
                            has_rows(prefix + "down_proj", inner, builder.width);
  const auto stacked = [&](const std::string& name, int64_t rows, int64_t columns, int64_t expert) {
    return inputs_first ? transposed(loader.matrix(name, {count, columns, rows}, expert))
                        : loader.matrix(name, {count, rows, columns}, expert);
  };
  for (int64_t expert = 0; expert < count; ++expert) {
    const auto load = [&](const std::string& part, int64_t outputs, int64_t inputs) {
      const std::string stack = prefix + part;
      if (loader.has(fused)) {
        return loader.projection(
            part == "down_proj"
                ? stacked(loader.has(stack) ? stack : stack + ".weight", outputs, inputs, expert)
                : stacked(fused, 2 * outputs, inputs, expert)
                      .part(part == "up_proj" ? outputs : 0, outputs));
      }
      if (!loader.has(stack + ".weight")) {
        const std::string own = prefix + std::to_string(expert) + ".";
        return loader.linear(own + part, outputs, inputs);
      }
      std::optional<Row> bias;
      if (loader.has(stack + ".bias")) bias = loader.row(stack + ".bias", {count, outputs}, expert);
      return loader.projection(loader.matrix(stack + ".weight", {count, outputs, inputs}, expert),
                               bias);
    };
    const int64_t width = builder.width;
    gate_and_up.push_back({{load("gate_proj", inner, width), load("up_proj", inner, width)}, gate});
    down.emplace_back(load("down_proj", width, inner));
  }
}

std::vector<int32_t> MoeBlock::experts_of(const Batch& batch) const {
  std::vector<int32_t> all;
  for (const Batch::Token& token : batch.tokens) {
    std::copy_n(&token_experts[token.id * routing.chosen], routing.chosen, std::back_inserter(all));
  }
  return all;
}

/// Every rank routes, and runs the experts that are dealt to it (expert parallelism).
Layer MoeBlock::place(Placer& placer) const {
  const int64_t count = router.outputs();
  check_sharding(placer.rank, count, 1, "experts");
  const bool on_host = placer.for_experts != nullptr;
  Placer& holder = on_host ? *placer.for_experts : placer;
  Experts experts{routing, placer.rank};
  experts.routing.bias = holder.place(routing_bias, {count});
  experts.routing.expert_scales = holder.place(expert_scales, {count});
  if (!token_experts.empty()) {
    experts.routing.fixed = holder.allocate(DType::kInt32, {Batch::kMaxTokens, routing.chosen});
  }
  for (int64_t expert = placer.rank.index; expert < count; expert += placer.rank.count) {
    experts.gate_and_up.push_back(holder.member(gate_and_up[expert], Placer::Use::kExpert));
    experts.down.push_back(holder.member(down[expert], Placer::Use::kExpert));
  }
  placer.footprint.chosen_share = static_cast<double>(routing.chosen) / static_cast<double>(count);
  placer.footprint.layer_operations +=
      2 * routing.chosen * 3 * experts.down[0]->parameters * std::ssize(experts.down) / count;

  const AddExperts add_routed = [this, experts](const Forward& forward, const Tensor& x,
                                                const Tensor& logits, const Tensor& out) {
    if (experts.routing.fixed) forward.upload(experts_of(*forward.batch), experts.routing.fixed);
    forward.add_experts(x, logits, experts, out);
  };
  return [add_experts = on_host ? offloaded(add_routed) : add_routed, norm = placer.place(norm),
          router_norm = placer.place(router_norm), router = placer.replicated(router),
          shared = shared ? shared->place(placer) : nullptr,
          shared_gate = shared_gate ? placer.replicated(*shared_gate) : nullptr](
             Forward& forward, const Tensor& x, const Tensor& out, bool add) {
    const Tensor normed = forward.take(x.shape[1]);
    forward.norm_gate_add({x, &norm}, normed);
    const Tensor logits = forward.project("router", router_norm ? x : normed, router_norm, *router);
    if (!add) forward.norm_gate_add({.x = normed, .factor = 0}, out);
    add_experts(forward, normed, logits, out);
    if (!shared) return;
    if (!shared_gate) return shared(forward, normed, out, true);
    const Tensor ungated = forward.take(x.shape[1]);
    shared(forward, normed, ungated, false);
    forward.norm_gate_add({.x = ungated,
                           .activation = NormGateAdd::kSigmoid,
                           .gate = forward.project("router", normed, {}, *shared_gate),
                           .kept = 1},
                          out);
  };
}

}  // namespace foveal::engine
