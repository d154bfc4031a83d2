#include "model/blocks/hyper_connection.hpp"

#include "runtime/placer.hpp"

namespace foveal::engine {
namespace {

Tensor stream_of(const Tensor& x, int64_t stream, int64_t width) {
  return slice(x, 1, features_of({stream, stream + 1}, width));
}

}  // namespace

std::vector<NormSpec> stream_norms(Builder& builder, const std::string& name) {
  const NormSpec all = builder.norm(name, builder.model.streams * builder.width);
  std::vector<NormSpec> norms;
  for (auto first = all.gain.begin(); first != all.gain.end(); first += builder.width) {
    norms.push_back({{first, first + builder.width}, all.epsilon});
  }
  return norms;
}

std::vector<Norm> place_norms(Placer& placer, std::span<const NormSpec> norms) {
  std::vector<Norm> placed;
  for (const NormSpec& norm : norms) placed.push_back(placer.place(norm));
  return placed;
}

Tensor normalize_streams(const Forward& forward, const Tensor& x, std::span<const Norm> norms) {
  const Tensor normed = forward.take(x.shape[1]);
  const int64_t width = x.shape[1] / std::ssize(norms);
  for (int64_t stream = 0; stream < std::ssize(norms); ++stream) {
    forward.norm_gate_add({stream_of(x, stream, width), &norms[stream]},
                          stream_of(normed, stream, width));
  }
  return normed;
}

ManifoldConnection::ManifoldConnection(Builder& builder, const std::string& prefix,
                                       std::unique_ptr<const Block> block)
    : StreamsBlock(std::move(block)),
      streams(builder.model.streams),
      iterations(builder.config.integer("hc_sinkhorn_iters", 1, 100)),
      epsilon(static_cast<float>(builder.config.positive("hc_eps"))) {
  Loader& loader = builder.loader;
  const int64_t count = inner ? (2 + streams) * streams : streams;
  logits = loader.projection(loader.matrix(prefix + "fn", {count, streams * builder.width}), {},
                             Loader::Precision::kExact);
  norm = builder.unit_norm(streams * builder.width);
  const std::vector<float> scales = loader.floats(prefix + "scale", {inner ? 3 : 1});
  for (int64_t index = 0; index < count; ++index) {
    affine.push_back(scales[std::min<int64_t>(index / streams, 2)]);
  }
  std::ranges::copy(loader.floats(prefix + "base", {count}), std::back_inserter(affine));
}

Layer ManifoldConnection::place(Placer& placer) const {
  return [this, norm = placer.place(norm), logits = placer.replicated(logits),
          affine = placer.place(affine, {2, logits.outputs()}),
          block = inner ? placer.place(*inner) : nullptr](Forward& forward, const Tensor& x,
                                                          const Tensor& out, bool) {
    const int64_t width = x.shape[1] / streams;
    const Tensor all = heads_of(x, streams, width);
    const Tensor weights =
        heads_of(forward.take((streams + 1) * (streams + 1)), streams + 1, streams + 1);
    const StreamBalance balance{forward.project("streams", x, norm, *logits), affine, iterations,
                                epsilon, weights};
    const Tensor input = block ? forward.take(width) : out;
    forward.run({"streams"}, [&](ModelBackend& backend) {
      backend.balance_streams(balance);
      backend.mix_streams({all, slice(weights, 1, {0, 1}), {}, heads_of(input, 1, width)});
    });
    if (!block) return;
    const Tensor result = forward.take(width);
    block(forward, input, result, false);
    forward.run({"streams"}, [&](ModelBackend& backend) {
      backend.mix_streams({all, slice(weights, 1, {1, streams + 1}), result, all});
    });
  };
}

GatedResidual::GatedResidual(Builder& builder, const std::string& prefix,
                             std::unique_ptr<const Block> block)
    : StreamsBlock(std::move(block)), norms(stream_norms(builder, prefix + "hc_norm")) {
  using enum Loader::Precision;
  const int64_t streams = builder.model.streams;
  const int64_t rank = builder.size("hc_lowrank");
  std::vector<Loader::Part> parts{{"input_mix_weight_down", rank, kHigh}};
  if (inner) parts.push_back({"block_inject_weight", streams, kHigh});
  down.parts =
      builder.loader.linears(prefix, parts, prefix + "down_inject", streams * builder.width, false);
  up = builder.loader.linear(prefix + "input_mix_weight_up", streams * builder.width, rank, false,
                             kHigh);
}

Layer GatedResidual::place(Placer& placer) const {
  return [norms = place_norms(placer, norms), down = placer.replicated(down),
          up = placer.replicated(up), block = inner ? placer.place(*inner) : nullptr](
             Forward& forward, const Tensor& x, const Tensor& out, bool) {
    constexpr auto kSigmoid = NormGateAdd::kSigmoid;
    const int64_t streams = std::ssize(norms);
    const int64_t width = x.shape[1] / streams;
    const float share = 1 / static_cast<float>(streams);
    const Tensor normed = normalize_streams(forward, x, norms);
    const Tensor low = forward.take(down->outputs);
    forward.norm_gate_add({.x = forward.project("streams", normed, {}, *down), .factor = share},
                          low);
    const Tensor hidden = slice(low, 1, {0, up->inputs});
    const Tensor activated = forward.take(up->inputs);
    forward.norm_gate_add({.x = hidden, .activation = kSigmoid, .gate = hidden}, activated);
    const Tensor gates = forward.project("streams", activated, {}, *up);
    const Tensor input = block ? forward.take(width) : out;
    for (int64_t stream = 0; stream < streams; ++stream) {
      forward.norm_gate_add({.x = stream_of(normed, stream, width),
                             .activation = kSigmoid,
                             .gate = stream_of(gates, stream, width),
                             .factor = share,
                             .kept = stream == 0 ? 0.0F : 1.0F},
                            input);
    }
    if (!block) return;
    const Tensor result = forward.take(width);
    block(forward, input, result, false);
    forward.norm_gate_add({.x = for_each_head(result, streams),
                           .activation = kSigmoid,
                           .gate = heads_of(low, streams, 1, up->inputs),
                           .factor = 2,
                           .kept = 1},
                          heads_of(out, streams, width));
  };
}

}  // namespace foveal::engine
