#include "model/loader.hpp"

#include <algorithm>
#include <numeric>

namespace foveal {
namespace {

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

void check_bytes(const StoredTensor& tensor, int64_t needed) {
  if (needed != std::ssize(tensor.bytes)) {
    tensor.refuse("has ", tensor.bytes.size(), " bytes, but its shape needs ", needed);
  }
}

Format checked_format(const StoredTensor& tensor) {
  if (!tensor.format) {
    tensor.refuse("has type ", tensor.type,
                  ", but foveal runs F32, F16, BF16, F8_E4M3 and F8_E5M2 weights");
  }
  const FormatTraits& traits = traits_of(*tensor.format);
  check_bytes(tensor, product(tensor.shape) / traits.block * traits.block_bytes);
  return *tensor.format;
}

}  // namespace

StoredMatrix transposed(StoredMatrix plain) {
  return {plain.format, plain.columns,      plain.rows,
          plain.row(0), plain.column_bytes, plain.row_bytes * plain.row_step};
}

const StoredTensor& Loader::find(const std::string& name, const std::vector<int64_t>& shape) const {
  if (!has(name)) {
    fail(ErrorCode::kBadFile, checkpoint.source, ": the weights lack the tensor ", name);
  }
  const StoredTensor& tensor = checkpoint.tensors.at(name);
  // GGUF files may drop leading axes of size 1.
  const size_t dropped = shape.size() - std::min(shape.size(), tensor.shape.size());
  if (product(std::span(shape).first(dropped)) != 1 ||
      !std::ranges::equal(tensor.shape, std::span(shape).subspan(dropped))) {
    tensor.refuse("has shape ", Shape{tensor.shape}, ", but the config implies ", Shape{shape});
  }
  return tensor;
}

Row Loader::row(const std::string& name, const std::vector<int64_t>& shape, int64_t index) const {
  const StoredTensor& tensor = find(name, shape);
  const Format format = checked_format(tensor);
  if (!is_float(format)) tensor.refuse("has type ", tensor.type, ", but must be F32, F16 or BF16");
  const DType dtype = dtype_of(format);
  const Row first{const_cast<std::byte*>(tensor.bytes.data()), dtype, size_of(dtype)};
  return first.from(index * shape.back());
}

std::vector<float> Loader::floats(const std::string& name, const std::vector<int64_t>& shape) {
  const Row stored = row(name, shape);
  if (options.dry) return {};
  const int64_t size = product(shape);
  const Array widened = backend.allocate(DType::kFloat32, {size});
  backend.write({stored.data, stored.dtype, {size}}, widened);
  const std::span<float> values = backend.read(widened);
  return {values.begin(), values.end()};
}

std::vector<float> Loader::parameters(const std::string& name, const std::vector<int64_t>& shape) {
  parameters_ += product(shape);
  return floats(name, shape);
}

Array Loader::array(const std::string& name, int64_t size, float shift) {
  const std::vector<float> values = parameters(name, {size});
  return array({size}, [&](int64_t index) { return values[index] + shift; });
}

Array Loader::array(std::initializer_list<int64_t> shape,
                    const std::function<float(int64_t)>& value_at) {
  Array array = backend.allocate(DType::kFloat32, shape);
  if (options.dry) return array;
  std::vector<float> values(count_elements(array));
  for (int64_t index = 0; float& value : values) value = value_at(index++);
  backend.write({values.data(), DType::kFloat32, shape}, array);
  return array;
}

StoredMatrix Loader::matrix(const std::string& name, std::vector<int64_t> shape,
                            int64_t index) const {
  const StoredTensor& tensor = find(name, shape);
  StoredMatrix matrix{checked_format(tensor), shape.end()[-2], shape.back()};
  const FormatTraits& traits = traits_of(matrix.format);
  matrix.column_bytes = traits.block_bytes;
  matrix.row_bytes = matrix.columns / traits.block * traits.block_bytes;
  matrix.data = tensor.bytes.data() + index * matrix.rows * matrix.row_bytes;
  if (!is_plain(matrix.format) || is_float(matrix.format)) return matrix;

  for (int64_t& size : std::span(shape).last(2)) size = ceil_div(size, kFloat8Block);
  const Row scales = row(name + "_scale_inv", shape, index * shape.end()[-2]);
  matrix.scales = scales.data;
  matrix.scale_dtype = scales.dtype;
  matrix.scale_row_bytes = shape.back() * scales.stride;
  return matrix;
}

StoredMatrix Loader::plain_matrix(const std::string& name, const std::vector<int64_t>& shape,
                                  int64_t index) const {
  row(name, shape);
  return matrix(name, shape, index);
}

StoredMatrix Loader::mxfp4_matrix(const std::string& name, std::vector<int64_t> shape,
                                  int64_t index) const {
  const auto bytes_of = [&](const char* ending) {
    const StoredTensor& tensor = find(name + ending, shape);
    if (tensor.type != "U8") tensor.refuse("has type ", tensor.type, ", but must be U8");
    check_bytes(tensor, product(shape));
    return tensor.bytes.data() + index * (std::ssize(tensor.bytes) / shape[0]);
  };
  StoredMatrix matrix{Format::kMxfp4, shape.end()[-2], shape.back()};
  if (matrix.columns % 32 != 0) {
    checkpoint.config.refuse(name, " has rows of ", matrix.columns, ", but MXFP4 has blocks of 32");
  }
  matrix.scale_row_bytes = shape.back() = matrix.columns / 32;
  matrix.scales = bytes_of("_scales");
  shape.push_back(16);
  matrix.row_bytes = matrix.columns / 2;
  matrix.data = bytes_of("_blocks");
  return matrix;
}

Projection Loader::projection(const StoredMatrix& matrix, std::optional<Row> bias,
                              Precision precision) const {
  using enum Format;
  Format format = matrix.format;
  if (options.quantize && precision != Precision::kExact && is_plain(format) &&
      matrix.columns % 32 == 0) {
    const bool wide = matrix.columns % 256 == 0;
    format = options.quantize == kQ8_0       ? kQ8_0
             : precision == Precision::kHigh ? (wide ? kQ6_K : kQ8_0)
                                             : (wide ? kQ4_K : kQ5_0);
  }
  return {matrix, format, bias};
}

Projection Loader::linear(const std::string& name, int64_t outputs, int64_t inputs, bool biased,
                          Precision precision) const {
  const StoredMatrix weight = matrix(name + ".weight", {outputs, inputs});
  return projection(weight, biased ? std::optional(row(name + ".bias", {outputs})) : std::nullopt,
                    precision);
}

std::shared_ptr<Weights> Loader::count(std::vector<Projection> parts, Gate gate,
                                       StoredWeights::Role role) {
  for (const Projection& part : parts) {
    const int64_t size = part.matrix.rows * part.matrix.columns;
    parameters_ += size + (part.bias ? part.matrix.rows : 0);
    parameters_by_format_[part.format] += size;
  }
  return std::make_shared<StoredWeights>(std::move(parts), gate, role);
}

std::shared_ptr<Weights> Loader::declare(const std::vector<Projection>& parts, Gate gate) {
  return count(parts, gate, StoredWeights::kDense);
}

std::shared_ptr<Weights> Loader::declare_expert(std::initializer_list<Projection> parts,
                                                Gate gate) {
  std::vector<Projection> kept(parts);
  if (options.experts == Residence::kMapped) {  // quantizing at each use would cost too much
    for (Projection& part : kept) part.format = part.matrix.format;
  }
  return count(std::move(kept), gate, StoredWeights::kExpert);
}

std::shared_ptr<Weights> Loader::declare_transposed(const StoredMatrix& matrix) {
  return std::make_shared<StoredWeights>(std::vector<Projection>{{matrix, matrix.format}}, Gate{},
                                         StoredWeights::kTransposed);
}

Format Loader::commonest_format() const {
  return std::ranges::max_element(parameters_by_format_, {},
                                  [](const auto& item) { return item.second; })
      ->first;
}

}  // namespace foveal
