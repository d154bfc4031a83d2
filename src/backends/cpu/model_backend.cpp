#include "backends/cpu/model_backend.hpp"

#include <cstring>

#include "backends/cpu/matmul/kernels.hpp"
#include "backends/cpu/ops/kernels.hpp"
#include "backends/cpu/parallel.hpp"
#include "backends/cpu/target.hpp"
#include "core/os/machine.hpp"

namespace foveal::cpu {
namespace {

float* floats_of(const Tensor& tensor, int64_t row) {
  return static_cast<float*>(tensor.data) + row * tensor.strides[0];
}

int64_t index_at(const Tensor& indices, int64_t place) {
  return static_cast<const int64_t*>(indices.data)[place];
}

template <class Body>
void for_each_row(const Tensor& tensor, const Body& body) {
  parallel_ranges(tensor.shape[0], tensor.shape[1], [&](Range rows) {
    for (int64_t row = rows.begin; row < rows.end; ++row) body(row);
  });
}

class Backend final : public ModelBackend {
 public:
  Array allocate(DType dtype, std::initializer_list<int64_t> shape) override {
    Tensor view(nullptr, dtype, shape);
    auto memory =
        std::make_shared<os::Mapping>(os::Mapping::zeros(count_elements(view) * size_of(dtype)));
    view.data = memory->data();
    return {view, std::move(memory)};
  }

  int64_t free_bytes() const override { return os::available_memory(); }

  void write(const Tensor& host, const Tensor& out) override {
    const int64_t count = count_elements(host);
    if (host.dtype != out.dtype) {
      tokens_.convert(row_of(host, 0), count, row_of(out, 0));
    } else if (count > 0) {
      std::memcpy(out.data, host.data, count * size_of(host.dtype));
    }
  }

  std::span<float> read(const Tensor& tensor) override {
    return {floats_of(tensor, 0), static_cast<size_t>(count_elements(tensor))};
  }

  std::unique_ptr<Weights> pack(std::span<const Projection> parts, Fusion fusion) override {
    auto weights = std::make_unique<PackedWeights>();
    weights->dtype = parts[0].weight.dtype;
    weights->fusion = fusion;
    weights->inputs = parts[0].weight.shape[1];
    int64_t columns = 0;
    for (const Projection& part : parts) columns += part.weight.shape[0];
    weights->outputs = fusion == Fusion::kStacked ? columns : columns / 2;

    const auto& kernels = kernels_of<MatmulKernels>(
        weights->dtype == DType::kBfloat16 ? instructions_.bfloat16 : instructions_.float32);
    weights->kernels = &kernels;
    weights->panels = ceil_div(columns, kernels.panel_columns);
    weights->panel_bytes = kernels.panel_elements(weights->inputs) * size_of(weights->dtype);
    weights->memory = os::Mapping::zeros(weights->panels * weights->panel_bytes);
    if (std::ranges::any_of(parts, [](const Projection& part) { return part.bias.has_value(); })) {
      weights->bias.resize(weights->panels * kernels.panel_columns);
    }
    parallel_for(weights->panels, threads(),
                 [&](int64_t panel, Worker) { kernels.pack(parts, *weights, panel); });
    return weights;
  }

  void embed(const Weights& table, const Tensor& tokens, const Tensor& out) override {
    const auto& packed = static_cast<const PackedWeights&>(table);
    for_each_row(out, [&](int64_t row) {
      packed.kernels->embed(packed, index_at(tokens, row), floats_of(out, row));
    });
  }

  void rms_norm(const Tensor& x, const std::optional<Tensor>& rows, const Tensor& gain,
                float epsilon, const Tensor& out) override {
    for_each_row(out, [&](int64_t row) {
      tokens_.rms_norm(floats_of(x, rows ? index_at(*rows, row) : row), floats_of(gain, 0), epsilon,
                       out.shape[1], floats_of(out, row));
    });
  }

  void project(const Tensor& x, const Weights& weights, const Tensor& out, bool add) override {
    const auto& packed = static_cast<const PackedWeights&>(weights);
    const MatmulKernels& kernels = *packed.kernels;
    const Range rows{0, x.shape[0]};
    const size_t left_bytes = rows.size() * kernels.left_row_bytes(weights.inputs);
    if (left_.size() < left_bytes) left_ = os::Mapping::zeros(2 * left_bytes);
    parallel_ranges(rows.size(), weights.inputs,
                    [&](Range part) { kernels.prepare(x, part, left_.data()); });

    // Long runs of panels stream best; rows are divided only to give every thread several tasks.
    constexpr int64_t kTasksPerThread = 8;
    constexpr int64_t kLeastTiles = 8;
    const int64_t wanted = kTasksPerThread * threads();
    const int64_t runs = std::min(packed.panels, wanted);
    const int64_t blocks = std::clamp<int64_t>(rows.size() / (kLeastTiles * kernels.tile_rows), 1,
                                               ceil_div(2 * wanted, runs));
    const Product product{packed, left_.data(), out, add};
    parallel_for(runs * blocks, threads(), [&](int64_t task, Worker) {
      kernels.multiply(product, rows.part(task / runs, blocks),
                       Range{0, packed.panels}.part(task % runs, runs));
    });
  }

  void split_heads(const HeadSplit& split) override {
    for_each_row(split.projections, [&](int64_t token) { tokens_.split_heads(split, token); });
  }

 private:
  const InstructionSet& instructions_ = active_instruction_set();
  const TokenKernels& tokens_ = kernels_of<TokenKernels>(instructions_.float32);
  os::Mapping left_;  // the input of a product, as its kernels take it
};

}  // namespace

std::unique_ptr<ModelBackend> make_model_backend() { return std::make_unique<Backend>(); }

}  // namespace foveal::cpu
