#include "load/loader.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/cpu/ops/kernels.hpp"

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

/// GGUF files may drop axes of size 1.
std::vector<int64_t> squeezed(std::vector<int64_t> shape) {
  if (!shape.empty()) shape.erase(std::remove(shape.begin(), shape.end() - 1, 1), shape.end() - 1);
  return shape.empty() ? std::vector<int64_t>{1} : shape;
}

}  // namespace

Loader::Loader(const Checkpoint& checkpoint, std::optional<Format> quantize)
    : checkpoint_(checkpoint), quantize_(quantize) {
  for (const auto& [name, tensor] : checkpoint.tensors) tensors_.emplace(name, Entry{&tensor});
}

void Loader::rename(const Renames& parts) {
  for (const auto& [old, entry] : std::exchange(tensors_, {})) {
    std::string name = old;
    for (const auto& [from, to] : parts) {
      if (const size_t at = name.find(from); at != name.npos) name.replace(at, from.size(), to);
    }
    if (!tensors_.emplace(name, entry).second) entry.tensor->refuse("is a second ", name);
  }
}

bool Loader::are_same(const std::string& name, const std::string& other) const {
  if (!has(name) || !has(other)) return false;
  const StoredTensor& first = *tensors_.at(name).tensor;
  const StoredTensor& second = *tensors_.at(other).tensor;
  const bool same = first.type == second.type && first.bytes.size() == second.bytes.size() &&
                    std::memcmp(first.bytes.data(), second.bytes.data(), first.bytes.size()) == 0;
  checkpoint_.release(second.bytes);
  return same;
}

void Loader::skip(const std::string& prefix) {
  for (auto each = tensors_.lower_bound(prefix);
       each != tensors_.end() && each->first.starts_with(prefix); ++each) {
    each->second.used = true;
  }
}

std::vector<std::pair<std::string_view, const StoredTensor*>> Loader::unused() const {
  std::vector<std::pair<std::string_view, const StoredTensor*>> left;
  for (const auto& [name, entry] : tensors_) {
    if (!entry.used) left.emplace_back(name, entry.tensor);
  }
  return left;
}

const StoredTensor& Loader::find(const std::string& name, const std::vector<int64_t>& shape) {
  if (!has(name)) {
    fail(ErrorCode::kBadFile, checkpoint_.source, ": the weights lack the tensor ", name);
  }
  Entry& entry = tensors_.at(name);
  entry.used = true;
  const StoredTensor& tensor = *entry.tensor;
  if (squeezed(tensor.shape) != squeezed(shape)) {
    tensor.refuse("has shape ", Shape{tensor.shape}, ", but the config implies ", Shape{shape});
  }
  return tensor;
}

Row Loader::row(const std::string& name, const std::vector<int64_t>& shape, int64_t index) {
  const StoredTensor& tensor = find(name, shape);
  const Format format = checked_format(tensor);
  if (!is_float(format)) tensor.refuse("has type ", tensor.type, ", but must be F32, F16 or BF16");
  const DType dtype = dtype_of(format);
  const Row first{const_cast<std::byte*>(tensor.bytes.data()), dtype, size_of(dtype)};
  return first.from(index * shape.back());
}

std::vector<float> Loader::floats(const std::string& name, const std::vector<int64_t>& shape,
                                  bool counted) {
  const Row stored = row(name, shape);
  std::vector<float> values(product(shape));
  cpu::token_kernels().convert(stored, std::ssize(values),
                               {reinterpret_cast<std::byte*>(values.data()), DType::kFloat32, 4});
  if (counted) parameters_ += std::ssize(values);
  return values;
}

StoredMatrix Loader::matrix(const std::string& name, std::vector<int64_t> shape, int64_t index) {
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

StoredMatrix Loader::mxfp4_matrix(const std::string& name, std::vector<int64_t> shape,
                                  int64_t index) {
  const auto bytes_of = [&](const char* ending) {
    const StoredTensor& tensor = find(name + ending, shape);
    if (tensor.type != "U8") tensor.refuse("has type ", tensor.type, ", but must be U8");
    check_bytes(tensor, product(shape));
    return tensor.bytes.data() + index * (std::ssize(tensor.bytes) / shape[0]);
  };
  StoredMatrix matrix{Format::kMxfp4, shape.end()[-2], shape.back()};
  if (matrix.columns % 32 != 0) {
    checkpoint_.config.refuse(name, " has rows of ", matrix.columns,
                              ", but MXFP4 has blocks of 32");
  }
  matrix.scale_row_bytes = shape.back() = matrix.columns / 32;
  matrix.scales = bytes_of("_scales");
  shape.push_back(16);
  matrix.row_bytes = matrix.columns / 2;
  matrix.data = bytes_of("_blocks");
  return matrix;
}

Format Loader::format_for(Format stored, int64_t inputs, Precision precision) const {
  using enum Format;
  if (!quantize_ || precision == Precision::kExact || !is_plain(stored) || inputs % 32 != 0) {
    return stored;
  }
  // Errors in the head go straight into the logits, and a prompt hardly uses it.
  if (quantize_ == kInt8 && precision == Precision::kLogits) return kQ8_0;
  if (quantize_ != kQ4_K) return *quantize_;
  const bool wide = inputs % 256 == 0;
  return precision == Precision::kUsual ? (wide ? kQ4_K : kQ5_0) : (wide ? kQ6_K : kQ8_0);
}

Projection Loader::projection(const StoredMatrix& matrix, std::optional<Row> bias,
                              Precision precision) {
  const Format format = format_for(matrix.format, matrix.columns, precision);
  parameters_ += matrix.rows * (matrix.columns + (bias ? 1 : 0));
  parameters_by_format_[format] += matrix.rows * matrix.columns;
  return {matrix, format, bias};
}

Projection Loader::linear(const std::string& name, int64_t outputs, int64_t inputs, bool biased,
                          Precision precision) {
  const StoredMatrix weight = matrix(name + ".weight", {outputs, inputs});
  return projection(weight, biased ? std::optional(row(name + ".bias", {outputs})) : std::nullopt,
                    precision);
}

std::vector<Projection> Loader::linears(const std::string& prefix, const std::vector<Part>& parts,
                                        const std::string& fused, int64_t inputs, bool biased) {
  int64_t total = 0;
  for (const Part& part : parts) total += part.outputs;
  std::vector<Projection> projections;
  for (int64_t first = 0; const auto& [name, outputs, precision] : parts) {
    const StoredMatrix weight =
        has(fused + ".weight") ? matrix(fused + ".weight", {total, inputs}).part(first, outputs)
                               : matrix(prefix + name + ".weight", {outputs, inputs});
    std::optional<Row> bias;
    if (biased) {
      bias = has(fused + ".bias") ? row(fused + ".bias", {total}).from(first)
                                  : row(prefix + name + ".bias", {outputs});
    }
    projections.push_back(projection(weight, bias, precision));
    first += outputs;
  }
  return projections;
}

Format Loader::commonest_format() const {
  return std::ranges::max_element(parameters_by_format_, {},
                                  [](const auto& item) { return item.second; })
      ->first;
}

}  // namespace foveal
