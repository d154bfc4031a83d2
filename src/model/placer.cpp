#include "model/placer.hpp"

#include <numeric>

#include "core/interrupt.hpp"

namespace foveal {
namespace {

const StoredWeights& stored(const Weights& weights) {
  return static_cast<const StoredWeights&>(weights);
}

std::span<const std::byte> extent_of(const StoredMatrix& matrix) {
  const int64_t row_bytes =
      is_plain(matrix.format) ? (matrix.columns - 1) * matrix.column_bytes + 1 : matrix.row_bytes;
  return {matrix.row(0), matrix.row(matrix.rows - 1) + row_bytes};
}

}  // namespace

int64_t Placer::block_of(const Weights& weights) {
  const Projection& part = stored(weights).parts[0];
  return std::max<int64_t>(traits_of(part.format).block, part.matrix.scales ? kFloat8Block : 1);
}

void Placer::whole(Slot& weights) {
  const StoredWeights& source = stored(*weights);
  if (source.role == StoredWeights::kTransposed) {
    return place_transposed(weights, source.parts[0].matrix);
  }
  place(weights, source.parts);
}

void Placer::some(WeightsList& list, Range own) {
  list = WeightsList(list.begin() + own.begin, list.begin() + own.end);
  for (Slot& weights : list) whole(weights);
}

void Placer::dealt(WeightsList& experts) {
  WeightsList own;
  for (int64_t expert = 0; expert < std::ssize(experts); ++expert) {
    if (rank.is_dealt(expert)) whole(own.emplace_back(experts[expert]));
  }
  experts = std::move(own);
}

void Placer::outputs(Slot& weights, std::initializer_list<Cut> cuts) {
  if (rank.count == 1) return whole(weights);
  std::vector<Projection> parts;
  for (const auto& [index, own] : cuts) {
    if (index >= stored(*weights).parts.size()) continue;
    Projection& part = parts.emplace_back(stored(*weights).parts[index]);
    part.matrix = part.matrix.part(own.begin, own.size());
    if (part.bias) part.bias = part.bias->from(own.begin);
  }
  place(weights, parts);
}

void Placer::inputs(Slot& weights, Range own) {
  Projection part = stored(*weights).parts[0];
  StoredMatrix& matrix = part.matrix;
  matrix.columns = own.size();
  matrix.data += own.begin / traits_of(matrix.format).block * matrix.column_bytes;
  if (matrix.scales) matrix.scales += own.begin / kFloat8Block * size_of(matrix.scale_dtype);
  if (!rank.leads()) part.bias.reset();
  place(weights, {&part, 1});
  weights->partial = rank.count > 1;
}

void Placer::vocabulary(Slot& weights) {
  const Range own = divide(rank, weights->outputs, 1, "tokens");
  outputs(weights, {{0, own}});
  weights->first_output = own.begin;
}

void Placer::place(Slot& weights, std::span<const Projection> parts) {
  const StoredWeights& source = stored(*weights);
  const Residence residence =
      source.role == StoredWeights::kExpert ? options_.experts : options_.dense;
  Slot packed = pack(parts, source.gate, residence);
  if (!options_.dry && residence != Residence::kMapped) {
    for (const Projection& part : parts) loader.checkpoint.release(extent_of(part.matrix));
  }
  weights = std::move(packed);
}

void Placer::place_transposed(Slot& weights, const StoredMatrix& matrix) {
  StoredMatrix plain = matrix;
  std::vector<float> decoded;
  if (!is_float(matrix.format)) {  // blocks cannot be turned
    if (!options_.dry) decoded = decode(matrix);
    plain = {Format::kFloat32,   matrix.rows,
             matrix.columns,     reinterpret_cast<const std::byte*>(decoded.data()),
             4 * matrix.columns, 4};
  }
  Projection turned = loader.projection(transposed(plain), {}, Loader::Precision::kHigh);
  if (!is_plain(matrix.format) && matrix.rows % 32 == 0) turned.format = Format::kQ8_0;
  Slot packed = pack({&turned, 1}, {}, options_.dense);
  if (!options_.dry) loader.checkpoint.release(extent_of(matrix));
  weights = std::move(packed);
}

Placer::Slot Placer::pack(std::span<const Projection> parts, Gate gate, Residence residence) {
  InterruptScope::throw_if_requested();
  const WeightsSummary summary = backend_.summarize(parts, gate);
  bytes_ += summary.bytes;
  if (options_.dry) return std::make_shared<Weights>(summary);
  Slot weights = backend_.pack(parts, gate, residence);
  if (options_.progress) options_.progress(bytes_);
  return weights;
}

std::vector<float> Placer::decode(const StoredMatrix& matrix) {
  const Projection all{matrix, matrix.format};
  std::vector<int64_t> rows(matrix.rows);
  std::iota(rows.begin(), rows.end(), 0);
  const Array indices = backend_.allocate(DType::kInt64, {matrix.rows});
  backend_.write(Tensor::of(rows), indices);
  const Array decoded = backend_.allocate(DType::kFloat32, {matrix.rows, matrix.columns});
  backend_.embed(*backend_.pack({&all, 1}, {}, Residence::kMapped), indices, 1, decoded);
  const std::span<float> values = backend_.read(decoded);
  return {values.begin(), values.end()};
}

}  // namespace foveal
