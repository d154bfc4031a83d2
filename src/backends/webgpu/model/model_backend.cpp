#include "backends/backends.hpp"

#include <cfloat>

#include "backends/gpu/model_backend.hpp"
#include "backends/webgpu/attention.hpp"
#include "backends/webgpu/copy.hpp"
#include "backends/webgpu/model/gemm.hpp"
#include "core/os/machine.hpp"

namespace foveal::webgpu {
namespace {

/// The low words of int64 indices, as [count, 1].
Tensor low_words(const Tensor& indices) {
  Tensor words = insert_axis(indices, 1);
  words.dtype = DType::kInt32;
  words.strides[0] = 2;
  return words;
}

/// See rows.wgsl.
void move_rows(const gpu::Move& move) {
  const HeadPart& from = move.from;
  const Tensor* places = move.scatter ? move.scatter : move.gather;
  const int64_t tokens = (places ? *places : move.to).shape[0];
  if (from.x.rank == 0 || tokens * from.x.shape[2] == 0) return;
  const bool normalizes = from.norm != nullptr && *from.norm;
  const auto source = [&](const Region& region) {
    return move.gather ? from.x : crop(from.x, region, 1);
  };
  const auto result = [&](const Region& region) {
    return move.scatter ? move.to : crop(move.to, region, 1);
  };
  const auto choose = [&](const Region& region) {
    return outer_axis(
        region, 1,
        !(move.gather || fits(source(region))) || !(move.scatter || fits(result(region))));
  };
  for_each_part(Region{Range{0, tokens}}, choose, [&](const Region& region) {
    const int team = from.x.shape[2] > 512 ? 64 : 16;
    // The two may be columns of one array, in the buffer that is written.
    const Array gate =
        move.gate.data ? apart_from(crop(move.gate, region, 1), source(region)) : Array();
    Launch("pairs rows", 64, team)
        .flag("GATHERS", move.gather != nullptr)
        .flag("SCATTERS", move.scatter != nullptr)
        .flag("NORMALIZES", normalizes)
        .flag("CENTERS", normalizes && from.norm->bias)
        .flag("ROTATES", from.rotations != nullptr)
        .flag("INTERLEAVED", from.interleaved)
        .flag("KEEPS", move.kept != 0)
        .flag("CLAMPS", bool{move.bounds})
        .constant("ACTIVATION", move.activation)
        .given_float("factor", move.factor)
        .given_float("kept", move.kept)
        .given_float("least", std::max(move.bounds.least, -FLT_MAX))  // WGSL has no infinity
        .given_float("most", std::min(move.bounds.most, FLT_MAX))
        .given("tokens", region[0].size())
        .given("heads", from.x.shape[1])
        .given_float("epsilon", normalizes ? from.norm->epsilon : 0)
        .reads("source", source(region),
               from.rotations ? Launch::Access::kElements : Launch::Access::kQuads)
        .reads("places", places ? low_words(crop(*places, region)) : Tensor())
        .reads("gain", normalizes ? Tensor(from.norm->gain) : Tensor(), Launch::Access::kElements)
        .reads("bias", normalizes ? Tensor(from.norm->bias) : Tensor(), Launch::Access::kElements)
        .reads("rotations",
               from.rotations ? slice(*from.rotations, 0, region[0].shift(move.first_rotation))
                              : Tensor(),
               Launch::Access::kElements)
        .reads("gate", gate)
        .writes("out", result(region))
        .run(ceil_div(region[0].size() * from.x.shape[1], 64 / team));
  });
}

class Backend final : public gpu::Backend {
 public:
  explicit Backend(bool deterministic) : deterministic_(deterministic) {}

  std::string name() const override { return "webgpu (" + Gpu::get().name + ")"; }

  Array allocate(DType dtype, std::initializer_list<int64_t> shape) override {
    return Gpu::get().allocate(dtype, shape);
  }

  /// WebGPU does not tell how much memory a device has. Most share the host's.
  Capacity capacity() const override {
    return {.free_bytes = os::available_memory(),
            .usual_cache_bytes = int64_t{1} << 30,
            .layer_cache_bytes = Gpu::get().binding_bytes};
  }

  void write(const Tensor& host, const Tensor& out) override {
    const std::span bytes = gpu::bytes_in(host);
    queue_.begin();
    const ScopeExit ending([&] { queue_.end(); });
    queue_.write(bytes, buffer_of(out), out.buffer_offset);
  }

  void copy(const Tensor& from, const Tensor& to) override {
    Queue::run([&] { queue_.copy(from, to); });
  }

  std::span<float> read(const Tensor& tensor) override {
    result_.resize(count_elements(tensor));
    queue_.begin();
    const ScopeExit ending([&] { queue_.end(); });
    queue_.read(buffer_of(tensor), tensor.buffer_offset,
                std::as_writable_bytes(std::span(result_)));
    return result_;
  }

  void begin_step() override { queue_.begin(); }
  void end_step() noexcept override { queue_.end(); }

  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate,
                                Residence residence) override {
    // What would be mapped is for one use, and takes no room among the weights that stay.
    return residence == Residence::kMapped ? WeightPacker().pack(parts, gate)
                                           : packer_.pack(parts, gate);
  }

  void embed(const Weights& table, const Tensor& tokens, float scale, const Tensor& out) override {
    Queue::run([&] { webgpu::embed(table, low_words(tokens), scale, out); });
  }

  void project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
               bool add) override {
    Queue::run([&] {
      const Array normed = norm ? queue_.scratch(DType::kFloat32, shape_of(x).sizes) : Array{x};
      if (norm) norm_gate_add({x, &norm}, normed);
      multiply({insert_axis(normed, 0), insert_axis(out, 0), std::array{&weights}, tiles(x), add});
    });
  }

  void project_heads(const Tensor& x, std::span<const std::shared_ptr<Weights>> weights,
                     const Tensor& out) override {
    const auto heads_first = [&](Tensor tensor) {
      tensor.shape = {std::ssize(weights), x.shape[0], tensor.shape[2]};
      std::swap(tensor.strides[0], tensor.strides[1]);
      return tensor;
    };
    Queue::run(
        [&] { multiply({heads_first(x), heads_first(out), pointers_to(weights), tiles(x)}); });
  }

  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out) override {
    Queue::run([&] { webgpu::add_experts(x, logits, experts, out, deterministic_); });
  }

  void attend(const Plan& plan, const Problem& given, const HeadParts& queries,
              const KvCache& cache) override {
    const Problem problem = CacheRows(cache).complete(given);
    const auto load = [&](const Microbatch& micro, const Pass& pass, const Tensor& plain,
                          const Tensor& rope) {
      const Request& request = pass.requests[0];
      for (auto [part, packed] : {std::pair{queries[0], plain}, {queries[1], rope}}) {
        if (part.x.rank == 0) continue;
        part.x = slice(part.x, 0, micro.queries);
        move_rows(
            {.from = part,
             .to = without_first_axis(packed),
             .first_rotation = micro.queries.begin + request.first_token - request.first_query});
      }
    };
    Queue::run([&] { webgpu::attend(plan, problem, load, deterministic_); });
  }

  void select_keys(const Plan& plan, const Selection& given, const HeadPart& queries,
                   const KvCache& cache) override {
    Queue::run([&] {
      Selection selection = CacheRows(cache).complete(given);
      const Array loaded = queue_.scratch(DType::kFloat32, shape_of(queries.x).sizes);
      move_rows({.from = queries, .to = loaded});
      selection.q = Rows(insert_axis(loaded, 0), false);
      webgpu::select_keys(plan, selection);
    });
  }

  void pool_rows(const Pooling& given) override {
    const Tensor out = slice(given.out, 0, {0, given.links.shape[0]});
    Queue::run([&] {
      Launch("pool")
          .given("gate_rows", given.gate_rows)
          .reads("rows", given.rows)
          .reads("links", given.links, Launch::Access::kElements)
          .writes("out", out)
          .run_over(out);
    });
  }

  void balance_streams(const StreamBalance& given) override {
    Queue::run([&] {
      Launch("balance", 64)
          .constant("STREAMS", given.out.shape[1] - 1)
          .given("tokens", given.out.shape[0])
          .given("iterations", given.iterations)
          .given_float("epsilon", given.epsilon)
          .reads("logits", given.logits, Launch::Access::kElements)
          .reads("affine", given.affine, Launch::Access::kElements)
          .writes("out", given.out, Launch::Access::kElements)
          .run(ceil_div(given.out.shape[0], 64));
    });
  }

  void mix_streams(const StreamMix& mix) override {
    const bool adds = mix.added.rank > 0;
    Queue::run([&] {
      Launch("mix_streams")
          .constant("STREAMS", mix.streams.shape[1])
          .flag("ADDS", adds)
          .given("rows", mix.out.shape[1])
          .reads("source", adds ? mix.added : mix.streams)
          .reads("weights", mix.weights, Launch::Access::kElements)
          .writes("out", mix.out)
          .run_over(slice(mix.out, 1, {0, 1}));
    });
  }

  void convolve(const Convolution& given) override {
    Queue::run([&] {
      Launch("convolve")
          .flag("SILU", given.silu)
          .reads("x", given.x)
          .reads("weights", given.weights)
          .reads("links", given.links, Launch::Access::kElements)
          .writes("recent", given.recent)
          .writes("tails", given.tails)
          .writes("out", given.out)
          .run_over(given.out);
    });
  }

  void apply_delta_rule(const DeltaProblem& problem) override {
    Queue::run([&] { webgpu::apply_delta_rule(problem, deterministic_); });
  }

  void draw_tokens(const Draws& draws, const Tensor& logits, float cap,
                   const Tensor& out) override {
    std::vector<uint32_t> words;
    append_words(std::span(draws.rows), words);
    const int64_t edits = append_words(std::span(draws.edits), words);
    Queue::run([&] {
      const Binding table = queue_.constants(words);
      const Array chunks = queue_.scratch(
          DType::kFloat32, {logits.shape[0], 4 * ceil_div(logits.shape[1], Draws::kChunk)});
      Launch("draw summarize_logits", 64)
          .flag("CAPPED", cap != 0)
          .table(table)
          .given("edits", edits)
          .given_float("cap", cap)
          .writes("logits", logits, Launch::Access::kElements)
          .writes("chunks", chunks)
          .run_over(chunks);
      Launch("draw choose_token", 128, 128)
          .table(table)
          .reads("logits", logits, Launch::Access::kElements)
          .reads("chunks", chunks)
          .writes("out", out, Launch::Access::kElements)
          .run(logits.shape[0]);
    });
  }

 private:
  void move(const gpu::Move& move) override {
    Queue::run([&] { move_rows(move); });
  }

  bool tiles(const Tensor& x) const { return deterministic_ || x.shape[0] > kMostDirectRows; }

  Queue& queue_ = Queue::get();
  bool deterministic_;
  WeightPacker packer_;
  std::vector<float> result_;
};

}  // namespace

std::unique_ptr<ModelBackend> make_model_backend(bool deterministic) {
  return std::make_unique<Backend>(deterministic);
}

}  // namespace foveal::webgpu
