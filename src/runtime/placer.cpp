#include "runtime/placer.hpp"

#include <numeric>

#include "core/interrupt.hpp"

namespace foveal::engine {
namespace {

Projection as_stored(const StoredMatrix& matrix) { return {matrix, matrix.format}; }

bool has_adapter(const Linear& linear) {
  return std::ranges::any_of(linear.parts, [](auto& part) { return bool{part.matrix.adapter}; });
}

bool is_clipped(const Projection& part) { return part.input_bounds || part.output_bounds; }

/// What `out` held goes into the sum only once, from the first rank.
Layer all_reduced(Layer shard, Rank rank) {
  return [shard = std::move(shard), rank](Forward& forward, const Tensor& x, const Tensor& out,
                                          bool add) {
    shard(forward, x, out, add && rank.leads());
    if (!forward.only_stores) forward.all_reduce(out);
  };
}

Layer normalized(Layer layer, const Norm& norm, float scale) {
  return [layer = std::move(layer), norm, scale](Forward& forward, const Tensor& x,
                                                 const Tensor& out, bool add) {
    const Tensor result = forward.take(out.shape[1]);
    layer(forward, x, result, false);
    forward.norm_gate_add({.x = result, .norm = &norm, .factor = scale, .kept = add ? scale : 0},
                          out);
  };
}

}  // namespace

Layer Placer::place(const Block& block) {
  Layer layer = block.place(*this);
  if (block.is_sharded() && rank.count > 1) layer = all_reduced(std::move(layer), rank);
  if (block.output_norm)
    layer = normalized(std::move(layer), place(block.output_norm), block.scale);
  return layer;
}

Norm Placer::place(const NormSpec& norm) {
  return {place(norm.gain, {std::ssize(norm.gain)}), norm.epsilon,
          place(norm.bias, {std::ssize(norm.bias)})};
}

Array Placer::place(std::span<const float> values, std::initializer_list<int64_t> shape) {
  if (values.empty()) return {};
  Array array = allocate(DType::kFloat32, shape);
  if (memory) placement.backend.write({values.data(), DType::kFloat32, shape}, array);
  return array;
}

Placer::Placed Placer::column_parallel(const Linear& linear, std::initializer_list<Cut> cuts,
                                       Use use) {
  if (rank.count == 1) return replicated(linear, use);
  Linear own({}, linear.gate);
  for (const auto& [index, outputs] : cuts) {
    if (index >= linear.parts.size()) continue;
    Projection& part = own.parts.emplace_back(linear.parts[index]);
    part.matrix = part.matrix.part(outputs.begin, outputs.size());
    if (part.bias) part.bias = part.bias->from(outputs.begin);
  }
  return replicated(own, use);
}

Placer::Placed Placer::row_parallel(const Linear& linear, Range inputs) {
  require(inputs.begin % linear.block() == 0, "cannot split a matrix among ", rank.count,
          " ranks, since its blocks keep ", linear.block(), " inputs together");
  Projection part = linear.parts[0];
  part.matrix = part.matrix.with_columns(inputs);
  if (!rank.leads()) part.bias.reset();
  return replicated(part, Use::kEachToken);
}

Placer::Placed Placer::vocabulary_parallel(const Linear& linear) {
  const Range own = shard(rank, linear.outputs(), 1, "tokens");
  Placed placed = column_parallel(linear, {{0, own}}, Use::kSometimes);
  placed->weights->first_output = own.begin;
  return placed;
}

Placer::Placed Placer::embedding(Linear linear) {
  require(!linear.parts[0].matrix.order, "an embedding in GPTQ's act-order is not supported");
  const std::shared_ptr<const LowRank> adapter = std::exchange(linear.parts[0].matrix.adapter, {});
  Placed placed = vocabulary_parallel(linear);
  if (!adapter) return placed;
  placed->down = vocabulary_parallel(as_stored(adapter->down))->weights;
  placed->adapters.push_back({.up = pack(as_stored(adapter->up), Use::kEachToken)});
  return placed;
}

Placer::Placed Placer::clipped(const Linear& linear, Use use) {
  const auto placed = std::make_shared<PlacedLinear>();
  static_cast<WeightsSummary&>(*placed) = placement.backend.summarize(linear.parts, linear.gate);
  placed->late_gate = linear.gate;
  for (const Projection& part : linear.parts) {
    placed->clipped.push_back({part.input_bounds, part.output_bounds, pack(part, use)});
  }
  return placed;
}

Placer::Placed Placer::replicated(const Linear& linear, Use use) {
  if (std::ranges::any_of(linear.parts, is_clipped)) return clipped(linear, use);
  const auto placed = std::make_shared<PlacedLinear>();
  if (has_adapter(linear)) place_adapters(linear, use, *placed);
  const bool gates_late = placed->late_gate.kind != Gate::kNone;
  placed->weights = pack({linear.parts, gates_late ? Gate{} : linear.gate}, use);
  static_cast<WeightsSummary&>(*placed) = *placed->weights;
  if (gates_late) placed->outputs = linear.outputs();

  const auto& order = linear.parts[0].matrix.order;
  for (const Projection& part : linear.parts) {
    const auto& own = part.matrix.order;
    require(own && order ? *own == *order : own == order,
            "projections of one input differ in their g_idx, which is not supported");
  }
  if (order) {
    placed->input_order = allocate(DType::kInt64, {linear.inputs()});
    if (memory) placement.backend.write(Tensor::of(*order), placed->input_order);
  }
  return placed;
}

std::shared_ptr<Weights> Placer::member(const Linear& linear, Use use) {
  constexpr std::string_view kWhere = " on routed experts or on kv_b_proj is not supported";
  require(!has_adapter(linear), "LoRA", kWhere, "; merge the adapter into its model with PEFT");
  require(!linear.parts[0].matrix.order && !linear.parts.back().matrix.order, "GPTQ's act-order",
          kWhere);
  return pack(linear, use);
}

/// Parts that were cut from one matrix share their ranks.
void Placer::place_adapters(const Linear& linear, Use use, PlacedLinear& placed) {
  Linear down;
  Range ranks, outputs;
  for (const LowRank* latest = nullptr; const Projection& part : linear.parts) {
    const StoredMatrix& matrix = part.matrix;
    outputs = {outputs.end, outputs.end + matrix.rows};
    if (!matrix.adapter) continue;
    if (std::exchange(latest, matrix.adapter.get()) != matrix.adapter.get()) {
      const Range inputs = Range{0, matrix.columns}.shift(matrix.first_column);
      require(inputs.begin % latest->down.block() == 0,
              "cannot split this quantized adapter among ranks");
      down.parts.push_back(as_stored(latest->down.with_columns(inputs)));
      ranks = {ranks.end, ranks.end + latest->down.rows};
    }
    placed.adapters.push_back(
        {ranks, outputs, pack(as_stored(latest->up.with_rows_of(matrix)), use)});
  }
  require(linear.gate.kind <= Gate::kGelu,
          "LoRA on an MLP with a clamp or with exact GELU is not supported");
  placed.down = pack(down, use);
  placed.late_gate = linear.gate;
}

std::shared_ptr<Weights> Placer::pack(Linear linear, Use use) {
  InterruptScope::throw_if_requested();
  const bool mapped =
      use == Use::kExpert && memory && memory->experts_mapped && !placement.offload.host;
  const std::vector<Projection> stored = linear.parts;
  std::vector<float> widened;
  for (Projection& part : linear.parts) {
    if (mapped) part.format = part.matrix.format;  // quantizing at each use would cost too much
    if (linear.transposed) part.matrix = transposed(widen(part.matrix, widened));
    if (placement.allows_int16 && use == Use::kEachToken &&
        part.matrix.columns % traits_of(Format::kInt16).block == 0 &&
        placement.backend.prefers_int16(part.format)) {
      part.format = Format::kInt16;
    }
  }
  const WeightsSummary summary = placement.backend.summarize(linear.parts, linear.gate);
  footprint.weight_bytes += summary.bytes;
  if (use == Use::kExpert) footprint.expert_bytes += summary.bytes;
  if (is_host_) footprint.host.weight_bytes += summary.bytes;
  if (is_host_ && use == Use::kExpert) footprint.host.expert_bytes += summary.bytes;
  if (use == Use::kEachToken) {
    footprint.dense_bytes += summary.bytes;
    footprint.layer_operations += 2 * summary.parameters;
  }
  if (!memory) return std::make_shared<Weights>(summary);

  std::shared_ptr<Weights> weights = placement.backend.pack(
      linear.parts, linear.gate, mapped ? Residence::kMapped : placement.residence);
  for (const Projection& part : stored) {
    if (!mapped && on_placed_) on_placed_(part.matrix.bytes(), footprint.weight_bytes);
  }
  return weights;
}

/// To float32 in `values` if it has blocks or scales, which cannot be transposed.
StoredMatrix Placer::widen(const StoredMatrix& matrix, std::vector<float>& values) const {
  if (is_float(matrix.format)) return matrix;
  if (memory) {
    ModelBackend& backend = placement.backend;
    const Projection all = as_stored(matrix);
    std::vector<int64_t> rows(matrix.rows);
    std::iota(rows.begin(), rows.end(), 0);
    const Array indices = allocate(DType::kInt64, {matrix.rows});
    const Array decoded = allocate(DType::kFloat32, {matrix.rows, matrix.columns});
    backend.write(Tensor::of(rows), indices);
    backend.embed(*backend.pack({&all, 1}, {}, Residence::kMapped), indices, 1, decoded);
    const std::span<float> result = backend.read(decoded);
    values.assign(result.begin(), result.end());
  }
  const auto* data = reinterpret_cast<const std::byte*>(values.data());
  return {Format::kFloat32, matrix.rows, matrix.columns, data, 4 * matrix.columns, 4};
}

Array Placer::allocate(DType dtype, std::initializer_list<int64_t> shape) const {
  return memory ? placement.backend.allocate(dtype, shape) : unbacked(dtype, shape);
}

Array Placer::reserve(DType dtype, std::initializer_list<int64_t> shape) const {
  return memory ? placement.backend.reserve(dtype, shape) : unbacked(dtype, shape);
}

size_t Placer::pool(const Footprint::Pool& wanted) {
  std::vector<Footprint::Pool>& pools = footprint.pools;
  for (size_t index = 0; index < pools.size(); ++index) {
    if (pools[index].window == wanted.window && pools[index].slack == wanted.slack) return index;
  }
  pools.push_back(wanted);
  pool_arrays.emplace_back();
  return pools.size() - 1;
}

Array Placer::allocate_pages(size_t pool, DType dtype, std::initializer_list<int64_t> shape) {
  const Array& array = pool_arrays[pool].emplace_back(
      placement.keeps_keys ? reserve(dtype, shape) : allocate(dtype, shape));
  const int64_t bytes = count_elements(array) / pages(pool) * size_of(dtype);
  Footprint::Pool& own = footprint.pools[pool];
  own.page_bytes += bytes;
  if (is_host_) {
    own.host_page_bytes += bytes;
  } else {
    own.layer_page_bytes = std::max(own.layer_page_bytes, bytes);
  }
  return array;
}

}  // namespace foveal::engine
