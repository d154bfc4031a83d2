#include "backends/backends.hpp"

#include "backends/cuda/microbatch.hpp"
#include "backends/cuda/model/gemm.hpp"
#include "backends/cuda/model/moves.hpp"
#include "backends/cuda/selection.hpp"
#include "backends/gpu/model_backend.hpp"

namespace foveal::cuda {
namespace {

constexpr int64_t kScratchReserve = int64_t{1} << 30;

class Backend final : public gpu::Backend {
 public:
  explicit Backend(bool deterministic) : deterministic_(deterministic) {}

  std::string name() const override { return "cuda (" + device_name() + ")"; }

  Array allocate(DType dtype, std::initializer_list<int64_t> shape) override {
    Tensor view(nullptr, dtype, shape);
    std::shared_ptr<void> memory = queue_.allocate(count_elements(view) * size_of(dtype));
    view.data = memory.get();
    view.device = Device::kCuda;
    return {view, std::move(memory)};
  }

  Capacity capacity() const override {
    const int64_t free = std::max<int64_t>(free_bytes() - kScratchReserve, 0);
    return {.free_bytes = free, .usual_cache_bytes = free / 2};
  }

  void write(const Tensor& host, const Tensor& out) override {
    const std::span bytes = gpu::bytes_in(host);
    if (!in_step_) return queue_.upload(bytes, out.data);
    queue_.add<run_copy>(CopyArguments{static_cast<const uint32_t*>(queue_.send(bytes)),
                                       static_cast<uint32_t*>(out.data), std::ssize(bytes) / 4});
  }

  void copy(const Tensor& from, const Tensor& to) override {
    queue_.add<run_copy>(CopyArguments{static_cast<const uint32_t*>(from.data),
                                       static_cast<uint32_t*>(to.data),
                                       count_elements(from) * size_of(from.dtype) / 4});
  }

  std::span<float> read(const Tensor& tensor) override { return queue_.finish(tensor); }

  void begin_step() override { in_step_ = true; }
  void end_step() noexcept override {
    in_step_ = false;
    queue_.discard();
    sent_plans_.clear();
  }

  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate,
                                Residence /*residence*/) override {
    return std::make_unique<DeviceWeights>(queue_, grids_, parts, gate);
  }

  void embed(const Weights& table, const Tensor& tokens, float scale, const Tensor& out) override {
    queue_.add<run_embed>(EmbedArguments{on_device(table).parts[0],
                                         static_cast<const int64_t*>(tokens.data), token_view(out),
                                         static_cast<int>(out.shape[0]), scale});
  }

  void project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
               bool add) override {
    queue_.begin_op();
    gemm_.project(x, norm, weights, out, add);
  }

  void project_heads(const Tensor& x, Members weights, const Tensor& out) override {
    queue_.begin_op();
    gemm_.project_heads(x, weights, out);
  }

  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out) override {
    queue_.begin_op();
    gemm_.add_experts(x, logits, experts, out);
  }

  void attend(const Plan& plan, const Problem& given, const HeadParts& queries,
              const KvCache& cache) override {
    queue_.begin_op();
    const DType element = cache.dtype == DType::kInt8 ? DType::kBfloat16 : cache.dtype;
    std::vector problems(plan.passes.size(), CacheRows(cache).complete(given));
    for (size_t pass = 0; pass < problems.size(); ++pass) {
      const Request& last = plan.passes[pass].requests.back();
      problems[pass].q = load_queries(queries[0], last, element);
      if (plan.heads.rope_size > 0) problems[pass].q_rope = load_queries(queries[1], last, element);
    }
    const SentPlan& sent = send(plan, element);
    void* states = queue_.scratch(sent.state_bytes);
    for (size_t index = 0; index < sent.microbatches.size(); ++index) {
      Launches launches;
      for (int64_t pass = 0; const Problem& problem : problems) {
        launches = sent.microbatches[index].launches(problem, element, sent.tables[index], states);
        for (const AttentionArguments& each : launches.attention) {
          if (each.pass == pass) queue_.add<run_attention>(each);
        }
        ++pass;
      }
      queue_.add<run_finish>(launches.finish);
    }
  }

  void select_keys(const Plan& plan, const Selection& given, const HeadPart& queries,
                   const KvCache& cache) override {
    queue_.begin_op();
    Selection selection = CacheRows(cache).complete(given);
    selection.q = load_queries(queries, plan.passes[0].requests.back(), DType::kFloat32);
    const SelectionTable own(plan);
    own.for_each_launch(selection, queue_.send(own.table().bytes()),
                        queue_.scratch(own.score_bytes()),
                        [&](const SelectArguments& each) { queue_.add<run_select>(each); });
  }

  void pool_rows(const Pooling& given) override {
    queue_.add<run_pool>(PoolArguments{
        token_view(given.rows), token_view(given.out),
        static_cast<const int32_t*>(given.links.data), given.links.shape[0],
        static_cast<int>(given.links.shape[1] - 2), static_cast<int>(given.gate_rows)});
  }

  void balance_streams(const StreamBalance& given) override {
    queue_.add<run_balance>(BalanceArguments{token_view(given.logits), token_view(given.out),
                                             floats_of(given.affine, 0), given.out.shape[0],
                                             static_cast<int>(given.iterations), given.epsilon});
  }

  void mix_streams(const StreamMix& mix) override {
    queue_.add<run_streams>(StreamArguments{token_view(mix.streams), token_view(mix.weights),
                                            mix.added.rank > 0 ? token_view(mix.added) : View{},
                                            token_view(mix.out), mix.out.shape[0],
                                            mix.out.shape[1]});
  }

  void convolve(const Convolution& given) override {
    queue_.add<run_convolve>(ConvolveArguments{
        token_view(given.x), token_view(given.weights), token_view(given.recent),
        token_view(given.tails), token_view(given.out),
        static_cast<const int32_t*>(given.links.data), static_cast<int>(given.x.shape[0]),
        static_cast<int16_t>(given.weights.shape[0] - 1), given.silu});
  }

  void apply_delta_rule(const DeltaProblem& problem) override {
    for (const gpu::DeltaRound& round : gpu::rounds_of(problem.jobs, deterministic_)) {
      queue_.begin_op();
      queue_.add<run_delta>(delta_arguments(problem, round,
                                            queue_.send(std::as_bytes(std::span(round.jobs))),
                                            queue_.scratch(record_bytes(problem, round))));
    }
  }

  void draw_tokens(const Draws& draws, const Tensor& logits, float cap,
                   const Tensor& out) override {
    queue_.begin_op();
    const int64_t chunks = ceil_div(logits.shape[1], Draws::kChunk);
    queue_.add<run_draw>(DrawArguments{
        static_cast<const Draw*>(queue_.send(std::as_bytes(std::span(draws.rows)))),
        static_cast<const LogitEdit*>(queue_.send(std::as_bytes(std::span(draws.edits)))),
        floats_of(logits, 0),
        static_cast<LogitChunk*>(
            queue_.scratch(logits.shape[0] * chunks * int64_t{sizeof(LogitChunk)})),
        floats_of(out, 0), static_cast<int>(logits.shape[0]), static_cast<int>(logits.shape[1]),
        static_cast<int>(chunks), cap});
  }

 private:
  void move(const gpu::Move& move) override { move_rows(queue_, move); }

  struct SentPlan {
    std::vector<Microbatch> microbatches;
    std::vector<const void*> tables;
    int64_t state_bytes = 0;
  };

  /// Once in a step, for all layers.
  const SentPlan& send(const Plan& plan, DType element) {
    const auto [found, is_new] = sent_plans_.try_emplace(&plan);
    SentPlan& sent = found->second;
    if (!is_new) return sent;
    sent.microbatches = Microbatch::divide(plan, element, deterministic_);
    for (const Microbatch& micro : sent.microbatches) {
      sent.tables.push_back(queue_.send(micro.table().bytes()));
      sent.state_bytes = std::max(sent.state_bytes, micro.state_bytes());
    }
    return sent;
  }

  /// Normalized, rotated and rounded, up to the end of the `last` request of a pass.
  Rows load_queries(const HeadPart& part, const Request& last, DType dtype) {
    const Tensor loaded =
        queue_.scratch(dtype, {last.first_query + last.queries, part.x.shape[1], part.x.shape[2]});
    move_rows(queue_, {.from = part,
                       .to = loaded,
                       .first_rotation = last.first_token - last.first_query,
                       .independent = true});
    return Rows(insert_axis(loaded, 0), false);
  }

  bool deterministic_;
  Queue queue_;
  Gemm gemm_{queue_, deterministic_};
  Grids grids_;
  bool in_step_ = false;
  std::map<const Plan*, SentPlan> sent_plans_;
};

}  // namespace

std::unique_ptr<ModelBackend> make_model_backend(bool deterministic) {
  require_device();
  return std::make_unique<Backend>(deterministic);
}

}  // namespace foveal::cuda
