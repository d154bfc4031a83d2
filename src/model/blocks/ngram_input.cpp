#include "model/blocks/ngram_input.hpp"

#include "backends/backends.hpp"
#include "model/blocks/hyper_connection.hpp"
#include "runtime/cache_groups.hpp"

namespace foveal::engine {
namespace {

struct NgramLayer {
  void operator()(Forward& forward, const Tensor& x, const Tensor& out, bool /*add*/) const {
    const int64_t all = x.shape[1];
    const int64_t streams = std::ssize(convolution_norms);
    const int64_t width = all / streams;
    const auto by_stream = [&](const Tensor& each) { return heads_of(each, streams, width); };
    forward.run({"n-grams"}, [&](ModelBackend&) {
      forward.upload(table.embed(*forward.batch, *host), embedded);
    });
    const Tensor projected =
        forward.project("n-grams", slice(embedded, 0, {0, x.shape[0]}), {}, *keys_and_value);

    const Tensor keys = forward.take(all);
    const Tensor products = forward.take(all);
    forward.norm_gate_add({by_stream(projected), &norm}, by_stream(keys));
    forward.norm_gate_add({.x = by_stream(x),
                           .norm = &norm,
                           .activation = NormGateAdd::kLinear,
                           .gate = by_stream(keys)},
                          by_stream(products));
    const Tensor taken = forward.take(all);
    forward.norm_gate_add(
        {.x = for_each_head(slice(projected, 1, {all, all + width}), streams),
         .activation = NormGateAdd::kRootSigmoid,
         .gate = heads_of(forward.project("n-grams", products, {}, *agreement), streams, 1)},
        by_stream(taken));

    const Tensor normed = normalize_streams(forward, taken, convolution_norms);
    const Convolution convolution{normed,       taps,
                                  recent.links, recent.store(forward, normed, cache),
                                  keys,         products};  // it reads and writes no tails
    forward.run({"convolution"}, [&](ModelBackend& backend) { backend.convolve(convolution); });
    for (const Tensor& term : {taken, convolution.out})
      forward.norm_gate_add({.x = term, .kept = 1}, out);
  }

  const NgramTable& table;
  const RecentRowsGroup& recent;
  const KvCache& cache;
  std::shared_ptr<ModelBackend> host;
  Array embedded, taps;
  Norm norm;
  std::vector<Norm> convolution_norms;
  std::shared_ptr<PlacedLinear> keys_and_value, agreement;
};

}  // namespace

NgramInput::NgramInput(Builder& builder, int64_t layer)
    : table(builder, Builder::name(layer, "ple.ple_embedding.")),
      convolution_norms(stream_norms(builder, Builder::name(layer, "ple.norm_conv"))),
      dilation(builder.size("ngram_size")) {
  const std::string prefix = Builder::name(layer, "ple.");
  const int64_t width = builder.width;
  const int64_t all = builder.model.streams * width;
  keys_and_value.parts = {builder.loader.linear(prefix + "key_proj", all, table.width()),
                          builder.loader.linear(prefix + "value_proj", width, table.width())};
  norm = builder.unit_norm(width);
  const NormSpec of_keys = builder.norm(prefix + "norm_key", all);
  const NormSpec of_queries = builder.norm(prefix + "norm_query", all);
  agreement.resize(builder.model.streams * all);
  for (int64_t feature = 0; feature < all; ++feature) {
    agreement[feature / width * all + feature] =
        of_keys.gain[feature] * of_queries.gain[feature] / std::sqrt(static_cast<float>(width));
  }
  taps = {builder.loader, prefix + "conv1d", all,
          builder.config.integer("ple_conv_kernel_size", 1, Convolution::kMostTaps), false};
}

Layer NgramInput::place(Placer& placer) const {
  const int64_t streams = std::ssize(convolution_norms);
  const int64_t all = keys_and_value.outputs();
  RecentRowsGroup& recent =
      placer.groups.recent.join({.size = all, .taps = taps.count, .dilation = dilation}, placer);
  const StoredMatrix sums{
      Format::kFloat32, streams, all, std::as_bytes(std::span(agreement)).data(), 4 * all, 4};
  return NgramLayer{table,
                    recent,
                    recent.cache_of(this, placer),
                    cpu::make_model_backend(),
                    placer.allocate(DType::kFloat32, {Batch::kMaxTokens, table.width()}),
                    taps.place(placer, {{0, all}}),
                    placer.place(norm),
                    place_norms(placer, convolution_norms),
                    placer.replicated(keys_and_value),
                    placer.replicated(Projection{sums})};
}

}  // namespace foveal::engine
