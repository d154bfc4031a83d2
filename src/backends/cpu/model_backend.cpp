#include "backends/backends.hpp"

#include "backends/cpu/attention_backend.hpp"
#include "backends/cpu/kv_cache/backend.hpp"
#include "backends/cpu/moe.hpp"
#include "backends/cpu/ops/logit_kernels.hpp"
#include "core/stream_balance.hpp"

namespace foveal::cpu {
namespace {

int64_t index_at(const Tensor& indices, int64_t place) {
  return static_cast<const int64_t*>(indices.data)[place];
}

class Backend final : public KvCacheBackend {
 public:
  std::string name() const override { return "cpu"; }

  Array allocate(DType dtype, std::initializer_list<int64_t> shape) override {
    Array array = reserve(dtype, shape);
    commit(array, count_elements(array) * size_of(dtype));
    return array;
  }

  Array reserve(DType dtype, std::initializer_list<int64_t> shape) override {
    Tensor view(nullptr, dtype, shape);
    auto memory =
        std::make_shared<os::Mapping>(os::Mapping::reserve(count_elements(view) * size_of(dtype)));
    view.data = memory->data();
    return {view, std::move(memory)};
  }

  void commit(const Array& reserved, int64_t bytes) override {
    static_cast<os::Mapping*>(reserved.memory.get())->commit(bytes);
  }

  Capacity capacity() const override {
    return {.free_bytes = os::available_memory(), .maps_weights = true, .commits_lazily = true};
  }

  void write(const Tensor& host, const Tensor& out) override {
    const int64_t bytes = count_elements(host) * size_of(host.dtype);
    std::copy_n(static_cast<const std::byte*>(host.data), bytes, static_cast<std::byte*>(out.data));
  }

  void copy(const Tensor& from, const Tensor& to) override {
    parallel_ranges(count_elements(from) * size_of(from.dtype), 1, [&](Range bytes) {
      std::copy_n(static_cast<const std::byte*>(from.data) + bytes.begin, bytes.size(),
                  static_cast<std::byte*>(to.data) + bytes.begin);
    });
  }

  std::span<float> read(const Tensor& tensor) override {
    return {floats_of(tensor, 0), static_cast<size_t>(count_elements(tensor))};
  }

  void begin_step() override {
    if (threads() > 1) region_.emplace();
  }
  void end_step() noexcept override { region_.reset(); }

  bool prefers_int16(Format stored) const override { return cpu::prefers_int16(stored); }

  WeightsSummary summarize(std::span<const Projection> parts, Gate gate) const override {
    return cpu::summarize(parts, gate);
  }

  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Gate gate,
                                Residence residence) override {
    return packer_.pack(parts, gate, residence);
  }

  void embed(const Weights& table, const Tensor& tokens, float scale, const Tensor& out) override {
    const Panels& panels = static_cast<const PackedWeights&>(table).parts[0];
    const auto unpack = [&](int64_t row, const auto& panel_at) {
      const int64_t output = index_at(tokens, row) - table.first_output;
      if (Range{0, table.outputs}.contains(output)) {
        panels.kernels->unpack(panel_at(output / kPanelColumns), output % kPanelColumns,
                               scale * panels.source.factor, floats_of(out, row));
      } else {
        std::fill_n(floats_of(out, row), out.shape[1], 0.0F);
      }
    };
    if (!panels.is_mapped()) {
      return parallel_each(out.shape[0], 8 * out.shape[1], [&](int64_t row) {
        unpack(row, [&](int64_t index) { return panels.panel(index, nullptr); });
      });
    }
    std::byte* room = scratch_.reserve(panels.panel_bytes());
    Panel panel{};
    for (int64_t row = 0, latest = -1; row < out.shape[0]; ++row) {
      unpack(row, [&](int64_t index) {
        if (std::exchange(latest, index) != index) panel = panels.panel(index, room);
        return panel;
      });
    }
  }

  void norm_gate_add(const NormGateAdd& how, const Tensor& out) override {
    const int64_t heads = out.rank == 3 ? out.shape[1] : 1;
    const int64_t size = out.shape[out.rank - 1];
    const bool gated = how.activation != NormGateAdd::kUngated;
    parallel_each(out.shape[0], heads * size, [&](int64_t token) {
      for (int64_t head = 0; head < heads; ++head) {
        tokens_.norm_gate_add(
            how, floats_of(how.x, how.rows ? index_at(*how.rows, token) : token, head),
            gated ? floats_of(how.gate, token, head) : nullptr, size, floats_of(out, token, head));
      }
    });
  }

  void rotate(const HeadPart& part, const Tensor& out) override { move_heads(part, out); }

  void gather_features(const Tensor& x, const Tensor& order, const Tensor& out) override {
    parallel_each(x.shape[0], 4 * x.shape[1], [&](int64_t token) {
      const float* from = floats_of(x, token);
      float* to = floats_of(out, token);
      for (int64_t place = 0; place < x.shape[1]; ++place) to[place] = from[index_at(order, place)];
    });
  }

  void project(const Tensor& x, const Norm& norm, const Weights& weights, const Tensor& out,
               bool add) override {
    gemm_.clear();
    gemm_.add(weights, {0, x.shape[0]}, floats_of(out, 0), out.strides[0], add, out.shape[1]);
    gemm_.run(x.shape[0], [&](int64_t row) { return floats_of(x, row); }, norm);
  }

  void project_heads(const Tensor& x, std::span<const std::shared_ptr<Weights>> weights,
                     const Tensor& out) override {
    const int64_t tokens = x.shape[0];
    gemm_.clear();
    for (int64_t head = 0; head < std::ssize(weights); ++head) {
      gemm_.add(*weights[head], Range{0, tokens}.shift(head * tokens), floats_of(out, 0, head),
                out.strides[0], false);
    }
    gemm_.run(tokens * std::ssize(weights),
              [&](int64_t row) { return floats_of(x, row % tokens, row / tokens); }, {});
  }

  void add_experts(const Tensor& x, const Tensor& logits, const Experts& experts,
                   const Tensor& out) override {
    moe_.add(x, logits, experts, out);
  }

  void pool_rows(const Pooling& given) override {
    parallel_each(given.links.shape[0], 4 * given.links.shape[1] * given.rows.shape[1],
                  [&](int64_t entry) { tokens_.pool_rows(given, entry); });
  }

  void balance_streams(const StreamBalance& given) override {
    const int64_t count = given.logits.shape[1];
    parallel_each(given.out.shape[0], 8 * count * given.iterations, [&](int64_t token) {
      TokenBalance{floats_of(given.logits, token), floats_of(given.affine, 0),
                   floats_of(given.out, token),    static_cast<int>(given.out.shape[1] - 1),
                   static_cast<int>(count),        given.epsilon}
          .run(static_cast<int>(given.iterations));
    });
  }

  void mix_streams(const StreamMix& mix) override {
    parallel_each(mix.out.shape[0], mix.streams.shape[1] * mix.streams.shape[2],
                  [&](int64_t token) { tokens_.mix_streams(mix, token); });
  }

  void convolve(const Convolution& given) override {
    parallel_each(given.x.shape[0], 4 * given.x.shape[1],
                  [&](int64_t token) { tokens_.convolve(given, token); });
  }

  void apply_delta_rule(const DeltaProblem& problem) override {
    attention_backend().apply_delta_rule(problem, {});
  }

 private:
  const TokenKernels& tokens_ = token_kernels();
  WeightPacker packer_{numa_nodes()};
  Gemm gemm_;
  MoeLayer moe_{gemm_};
  std::optional<ParallelRegion> region_;
};

}  // namespace

const TokenKernels& token_kernels() {
  return float32_kernels_of<TokenKernels>(active_instruction_set().float32);
}

const LogitKernels& logit_kernels() {
  return float32_kernels_of<LogitKernels>(active_instruction_set().float32);
}

std::unique_ptr<ModelBackend> make_model_backend() { return std::make_unique<Backend>(); }

}  // namespace foveal::cpu
