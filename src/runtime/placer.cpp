#include "runtime/placer.hpp"

#include <numeric>

#include "core/interrupt.hpp"

namespace foveal::engine {
namespace {

std::span<const std::byte> stored_bytes(const StoredMatrix& matrix) {
  const int64_t row_bytes =
      is_plain(matrix.format) ? (matrix.columns - 1) * matrix.column_bytes + 1 : matrix.row_bytes;
  return {matrix.row(0), matrix.row(matrix.rows - 1) + row_bytes};
}

/// What `out` held goes into the sum only once, from the first rank.
Layer all_reduced(Layer shard, Rank rank) {
  return [shard = std::move(shard), rank](Forward& forward, const Tensor& x, const Tensor& out,
                                          bool add) {
    shard(forward, x, out, add && rank.leads());
    forward.all_reduce(out);
  };
}

Layer normalized(Layer layer, const RmsNorm& norm, float scale) {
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

RmsNorm Placer::place(const NormSpec& norm) {
  return {place(norm.gain, {std::ssize(norm.gain)}), norm.epsilon};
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
  StoredMatrix& matrix = part.matrix;
  matrix.columns = inputs.size();
  matrix.data += inputs.begin / traits_of(matrix.format).block * matrix.column_bytes;
  if (matrix.scales) matrix.scales += inputs.begin / kFloat8Block * size_of(matrix.scale_dtype);
  if (!rank.leads()) part.bias.reset();
  return replicated(part, Use::kEachToken);
}

Placer::Placed Placer::vocabulary_parallel(const Linear& linear) {
  const Range own = shard(rank, linear.outputs(), 1, "tokens");
  Placed weights = column_parallel(linear, {{0, own}}, Use::kSometimes);
  weights->first_output = own.begin;
  return weights;
}

Placer::Placed Placer::replicated(Linear linear, Use use) {
  InterruptScope::throw_if_requested();
  const bool mapped = use == Use::kExpert && memory && memory->experts_mapped;
  const std::vector<Projection> stored = linear.parts;
  std::vector<float> widened;
  for (Projection& part : linear.parts) {
    if (mapped) part.format = part.matrix.format;  // quantizing at each use would cost too much
    if (linear.transposed) part.matrix = transposed(widen(part.matrix, widened));
  }
  const WeightsSummary summary = placement.backend.summarize(linear.parts, linear.gate);
  footprint.weight_bytes += summary.bytes;
  if (use == Use::kExpert) footprint.expert_bytes += summary.bytes;
  if (use == Use::kEachToken) {
    footprint.dense_bytes += summary.bytes;
    footprint.layer_operations += 2 * summary.parameters;
  }
  if (!memory) return std::make_shared<Weights>(summary);

  Placed weights = placement.backend.pack(linear.parts, linear.gate,
                                          mapped ? Residence::kMapped : placement.residence);
  for (const Projection& part : stored) {
    if (!mapped && on_placed_) on_placed_(stored_bytes(part.matrix), footprint.weight_bytes);
  }
  return weights;
}

/// To float32 in `values` if it has blocks or scales, which cannot be transposed.
StoredMatrix Placer::widen(const StoredMatrix& matrix, std::vector<float>& values) const {
  if (is_float(matrix.format)) return matrix;
  if (memory) {
    ModelBackend& backend = placement.backend;
    const Projection all{matrix, matrix.format};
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
  const Array& array = pool_arrays[pool].emplace_back(allocate(dtype, shape));
  const int64_t bytes = count_elements(array) / pages(pool) * size_of(dtype);
  footprint.pools[pool].page_bytes += bytes;
  footprint.pools[pool].layer_page_bytes = std::max(footprint.pools[pool].layer_page_bytes, bytes);
  return array;
}

}  // namespace foveal::engine
